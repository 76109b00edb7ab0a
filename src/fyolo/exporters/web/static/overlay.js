// Draws boxes and labels on a canvas that overlays an image, which is centered and scaled to fit.

const LABEL_HEIGHT = 20;
const LABEL_MARGIN = 5;
const MAX_NAME_LENGTH = 40;

/** Light enough for black text. The golden angle keeps adjacent classes far apart. */
export function getClassColor(classId) {
  return `hsl(${(classId * 137.5 + 15) % 360} 90% 66%)`;
}

export function drawBoxes(canvas, { boxes = [], width, height, mirrored }) {
  const { clientWidth, clientHeight } = canvas;
  canvas.width = Math.round(clientWidth * devicePixelRatio);
  canvas.height = Math.round(clientHeight * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, {
    lineWidth: 2.5,
    lineJoin: "round",
    font: "600 13px system-ui, sans-serif",
    textBaseline: "middle",
  });

  const scale = Math.min(clientWidth / width, clientHeight / height);
  const byAscendingConfidence = [...boxes].reverse().map(({ xyxy: [left, top, right, bottom], ...box }) => ({
    ...box,
    x: clientWidth / 2 + (mirrored ? width / 2 - right : left - width / 2) * scale,
    y: clientHeight / 2 + (top - height / 2) * scale,
    size: [(right - left) * scale, (bottom - top) * scale],
  }));
  for (const { x, y, size, classId } of byAscendingConfidence) {
    context.strokeStyle = getClassColor(classId);
    context.strokeRect(x, y, ...size);
  }
  const labels = [];
  for (const box of byAscendingConfidence.reverse()) {
    const candidates = listLabelCandidates(context, box, clientWidth);
    const label = candidates.find((candidate) => !labels.some((other) => isOverlapping(candidate, other)));
    if (!label) continue; // the box's color still identifies its class
    labels.push(label);
    context.fillStyle = getClassColor(box.classId);
    context.fillRect(label.left, label.top, label.width, LABEL_HEIGHT);
    context.fillStyle = "#000";
    context.fillText(label.text, label.left + LABEL_MARGIN, label.top + LABEL_HEIGHT / 2 + 1);
  }
}

/** Returns the possible labels of a box, best first: above or inside it, with or without the confidence. */
function listLabelCandidates(context, { x, y, size: [boxWidth], name, confidence }, canvasWidth) {
  const shortName = name.length > MAX_NAME_LENGTH ? `${name.slice(0, MAX_NAME_LENGTH)}…` : name;
  const texts = [`${shortName} ${Math.round(100 * confidence)}%`, shortName];
  const candidates = texts.flatMap((text) => {
    const width = context.measureText(text).width + 2 * LABEL_MARGIN;
    const left = Math.max(0, Math.min(x - context.lineWidth / 2, canvasWidth - width));
    return (y < LABEL_HEIGHT ? [y] : [y - LABEL_HEIGHT, y]).map((top) => ({ text, left, top, width }));
  });
  // A label inside a narrower box would cover the neighboring objects.
  return candidates.filter(({ top, width }) => top < y || y < LABEL_HEIGHT || width <= boxWidth);
}

function isOverlapping(a, b) {
  return a.left < b.left + b.width && b.left < a.left + a.width && Math.abs(a.top - b.top) < LABEL_HEIGHT;
}
