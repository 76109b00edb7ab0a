// The controls and statistics beside the image. Class names are only ever set as text.

import { getClassColor } from "./overlay.js";

const UPDATE_INTERVAL_MS = 500; // statistics that change faster cannot be read

const $ = (id) => document.getElementById(id);

export class Panel {
  #classButtons;
  #selectedClassIds = new Set();
  #latencies = []; // since the statistics were last shown
  #intervalStart = null;

  constructor({ names, width, height, precision, relaxedSimd }, onChange) {
    $("about").textContent = `${width}×${height} · ${precision} · WebAssembly ${relaxedSimd ? "relaxed " : ""}SIMD`;
    const updateControls = () => {
      this.#classButtons.forEach((button, classId) => button.setAttribute("aria-pressed", this.#selectedClassIds.has(classId)));
      $("all").hidden = this.#selectedClassIds.size === 0;
      $("hint").hidden = this.#selectedClassIds.size > 0;
      const selectedNames = [...this.#selectedClassIds].map((classId) => names[classId]);
      $("selection").textContent = selectedNames.length ? `Showing only: ${selectedNames.join(", ")}` : "";
      $("conf-value").textContent = `${$("conf").value}%`;
    };
    const addListener = (element, event, action) => element.addEventListener(event, () => [action?.(), updateControls(), onChange()]);
    this.#classButtons = names.map((name, classId) => {
      const button = Object.assign(document.createElement("button"), { textContent: name, title: name });
      button.style.setProperty("--color", getClassColor(classId));
      addListener(button, "click", () => this.#selectedClassIds.delete(classId) || this.#selectedClassIds.add(classId));
      return button;
    });
    $("classes").replaceChildren(...this.#classButtons);
    addListener($("all"), "click", () => this.#selectedClassIds.clear());
    addListener($("conf"), "input");
    $("search").oninput = ({ target }) => {
      const query = target.value.trim().toLowerCase();
      this.#classButtons.forEach((button, classId) => (button.hidden = !names[classId].toLowerCase().includes(query)));
      $("no-match").hidden = this.#classButtons.some((button) => !button.hidden);
    };
    updateControls();
  }

  get options() {
    return { conf: $("conf").value / 100, classes: this.#selectedClassIds.size ? [...this.#selectedClassIds] : null };
  }

  showResult({ boxes, milliseconds }, isPlaying) {
    $("count").textContent = boxes.length;
    this.#markDetected(boxes);
    const now = performance.now();
    if (!isPlaying || this.#intervalStart === null) {
      this.#showSpeed("–", [milliseconds], isPlaying ? now : null);
      return;
    }
    this.#latencies.push(milliseconds);
    if (now - this.#intervalStart >= UPDATE_INTERVAL_MS) {
      this.#showSpeed(Math.round((1000 * this.#latencies.length) / (now - this.#intervalStart)), this.#latencies, now);
    }
  }

  clear() {
    for (const id of ["fps", "latency", "count"]) $(id).textContent = "–";
    this.#markDetected([]);
    this.#intervalStart = null;
  }

  #markDetected(boxes) {
    const detected = new Set(boxes.map(({ classId }) => classId));
    this.#classButtons.forEach((button, classId) => button.classList.toggle("detected", detected.has(classId)));
  }

  #showSpeed(fps, latencies, intervalStart) {
    $("fps").textContent = fps;
    $("latency").textContent = (latencies.reduce((sum, each) => sum + each) / latencies.length).toFixed(1);
    [this.#latencies, this.#intervalStart] = [[], intervalStart];
  }
}
