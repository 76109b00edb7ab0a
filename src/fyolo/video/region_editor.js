// Lets the user draw a line or a zone on the preview, and copy its option for `fyolo track`.

const KINDS = {
  line: { minPoints: 2, maxPoints: 2, hint: "Click the line's two ends. The arrow points in." },
  zone: { minPoints: 3, maxPoints: Infinity, hint: "Click each of the zone's corners." },
};
const MIN_DRAG_PIXELS = 10; // on the screen

const svg = document.querySelector("svg");
const kindButtons = document.querySelectorAll("[data-kind]");
const [editor, shape, arrow, corners, undoButton, nameInput, optionInput, copyButton] = [
  "editor", "shape", "arrow", "corners", "undo", "name", "option", "copy",
].map((id) => document.getElementById(id));

let space = null; // { width, height, suffix }: the frame size of the coordinates, and the name's suffix for this source
let kind = null;
let points = [];

/** Set the coordinate system. Without one, as in `fyolo predict`, the editor is hidden. */
export function setRegionSpace(newSpace) {
  if (JSON.stringify(newSpace) === JSON.stringify(space)) return;
  space = newSpace;
  editor.hidden = !space;
  if (space) svg.setAttribute("viewBox", `0 0 ${space.width} ${space.height}`);
  render();
}

export function resetEditor(newKind = null) {
  [kind, points] = [newKind, []];
  render();
}

function render() {
  const isComplete = Boolean(space && kind && points.length >= KINDS[kind].minPoints);
  for (const button of kindButtons) button.ariaPressed = String(button.dataset.kind === kind);
  svg.classList.toggle("drawing", Boolean(kind));
  shape.setAttribute("points", points.join(" "));
  corners.setAttribute("d", points.map((point) => `M${point}h0`).join(""));
  arrow.setAttribute("d", isComplete && kind === "line" ? getArrowPath(...points) : "");
  // The name has only characters that no shell interprets.
  const name = nameInput.value.trim().replace(/[^\p{L}\p{N}_]+/gu, "_") || kind;
  optionInput.value = isComplete ? `--${kind} ${name}${space.suffix}=${points}` : "";
  optionInput.placeholder = KINDS[kind]?.hint ?? "Draw a line or a zone to get its option.";
  copyButton.textContent = "Copy";
  copyButton.disabled = !isComplete;
  undoButton.disabled = !points.length;
}

function getArrowPath([x1, y1], [x2, y2]) {
  const scale = Math.sqrt(space.width * space.height) / 20 / Math.hypot(x2 - x1, y2 - y1);
  const [dx, dy] = [(x2 - x1) * scale, (y2 - y1) * scale];
  const tip = [(x1 + x2) / 2 + dy, (y1 + y2) / 2 - dx];
  return `M${tip}l${-dy},${dx}M${tip}l${(dx - dy) / 4},${(dx + dy) / 4}M${tip}l${(-dx - dy) / 4},${(dx - dy) / 4}`;
}

function addPoint({ clientX, clientY }) {
  if (!kind || !space) return;
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
  const clamp = (value, max) => Math.round(Math.min(Math.max(value, 0), max));
  const point = [clamp(x, space.width), clamp(y, space.height)];
  if (String(point) === String(points.at(-1))) return; // a double click
  points = points.length < KINDS[kind].maxPoints ? [...points, point] : [point];
  render();
}

svg.onpointerdown = (press) => {
  if (press.button) return;
  addPoint(press);
  svg.setPointerCapture(press.pointerId);
  svg.onpointerup = (release) => {
    svg.onpointerup = null;
    const distance = Math.hypot(release.clientX - press.clientX, release.clientY - press.clientY);
    if (kind === "line" && points.length === 1 && distance >= MIN_DRAG_PIXELS) addPoint(release);
  };
};
for (const button of kindButtons) {
  button.onclick = () => resetEditor(button.dataset.kind === kind ? null : button.dataset.kind);
}
undoButton.onclick = () => {
  points.pop();
  render();
};
nameInput.oninput = render;
copyButton.onclick = () => {
  optionInput.select();
  // Unlike navigator.clipboard, this also works over plain HTTP from another computer.
  if (document.execCommand("copy")) copyButton.textContent = "Copied";
};
