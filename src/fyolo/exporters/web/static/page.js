// The page: one source at a time, whose newest frame goes to the worker whenever the worker is free.

import { drawBoxes } from "./overlay.js";
import { Panel } from "./panel.js";
import { captureFrame, openCamera, openFile, getSize } from "./sources.js";

const $ = (id) => document.getElementById(id);
const [stage, photo, video, overlay] = ["stage", "photo", "video", "overlay"].map($);
const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });

const START_ERROR =
  "The detector could not start. Check the connection and reload. It needs Chrome 108, Firefox 114 or Safari 16.4, or later.";

let panel;
let source = null;
let generation = 0; // incremented when a source starts to open, so that an earlier one that is still opening is dropped
let shownGeneration = 0; // the generation of `source`
let result = {};
let busy = false;
let stale = false;
let facingMode = "environment";

function showMessage(text) {
  Object.assign($("message"), { textContent: text, className: "" });
}

function showProgress(text) {
  $("progress").textContent = text;
}

function callWorker(message, transfer = []) {
  return new Promise((resolve, reject) => {
    worker.onmessage = ({ data }) => (data.error ? reject(new Error(data.error)) : resolve(data));
    worker.onerror = () => reject(new Error(START_ERROR));
    worker.postMessage(message, transfer);
  });
}

/** Replaces the source with the one that `open` returns, showing `progressText` meanwhile. If it fails, the source stays. */
async function changeSource(open, progressText) {
  const ownGeneration = ++generation;
  showMessage("");
  showProgress(progressText);
  let next;
  try {
    next = await open();
    if (ownGeneration === generation) {
      closeSource();
      await next.show();
    }
  } catch (error) {
    next?.close();
    if (ownGeneration !== generation) return;
    showProgress("");
    return showMessage(error.message);
  }
  if (ownGeneration !== generation) return next.close();
  source = next;
  source.track?.addEventListener("ended", () => {
    closeSource();
    showMessage("The camera was disconnected.");
  });
  showMessage(source.note ?? "");
  showProgress(source.element === photo ? "Detecting…" : "");
  shownGeneration = ownGeneration;
  updateLayout();
  requestDetection();
}

function closeSource() {
  source?.close();
  video.pause();
  source = null;
  clearResult();
}

function clearResult() {
  result = {};
  panel.clear();
  updateLayout();
}

function updateLayout() {
  for (const element of [photo, video]) element.hidden = element !== source?.element;
  $("placeholder").hidden = Boolean(source);
  $("flip").hidden = !source?.canFlip;
  $("camera").textContent = source?.track ? "Stop camera" : "Start camera";
  video.classList.toggle("mirrored", Boolean(source?.mirrored));
  stage.style.setProperty("--aspect", source ? getSize(source.element).join(" / ") : "");
  drawBoxes(overlay, result);
}

async function requestDetection() {
  stale = true;
  if (busy) return;
  busy = true;
  while (stale && source && !(source.element.readyState < video.HAVE_CURRENT_DATA)) {
    stale = false;
    const current = source;
    try {
      const bitmap = await captureFrame(current.element);
      const response = await callWorker({ bitmap, options: panel.options }, [bitmap]);
      if (current !== source || current.element.error) continue;
      result = { ...response, mirrored: current.mirrored };
      drawBoxes(overlay, result);
      panel.showResult(result, current.element === video && !video.paused);
    } catch (error) {
      if (current === source && !current.element.error) showMessage(`This frame could not be processed: ${error.message}`);
    }
    if (current === source && shownGeneration === generation) showProgress("");
  }
  busy = false;
}

function watchVideoFrames() {
  if (video.requestVideoFrameCallback) video.requestVideoFrameCallback(watchVideoFrames);
  else requestAnimationFrame(watchVideoFrames);
  if (source?.element === video && !video.paused) requestDetection();
}

function addEventListeners() {
  const startCamera = () => changeSource(() => openCamera(video, facingMode), "Starting the camera…");
  const openFirstFile = ([file]) => file && changeSource(() => openFile(photo, video, file), `Opening ${file.name}…`);
  $("camera").onclick = () => (source?.track ? closeSource() : startCamera());
  $("flip").onclick = () => {
    facingMode = source.mirrored ? "environment" : "user";
    closeSource(); // first, as a phone runs only one camera at a time
    startCamera();
  };
  $("open").onclick = () => $("file").click();
  $("file").onchange = ({ target }) => {
    openFirstFile(target.files);
    target.value = ""; // or the same file could not be chosen again
  };
  document.onpaste = ({ clipboardData }) => openFirstFile(clipboardData.files);
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      event.preventDefault();
      stage.classList.toggle("dragging", type === "dragover");
      if (type === "drop") openFirstFile(event.dataTransfer.files);
    });
  }
  video.onloadeddata = video.onseeked = video.onpause = requestDetection;
  video.onerror = () => {
    if (!source?.playbackError) return;
    showMessage(source.playbackError);
    clearResult();
  };
  video.onresize = updateLayout;
  new ResizeObserver(updateLayout).observe(stage);
  watchVideoFrames();
}

showMessage("Loading the model…");
try {
  panel = new Panel(await callWorker({}), requestDetection);
  addEventListeners();
  $("sources").disabled = false;
  showMessage("");
} catch (error) {
  showMessage(error.message);
}
