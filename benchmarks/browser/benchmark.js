// Times each candidate from a 640x480 frame to boxes, interleaved, so that drift in the machine's speed affects all.

import { load } from "./fyolo.js";
import * as ort from "./ort.wasm.min.mjs";

const CONF = 0.25;
const IOU = 0.45;
const MIN_LOGIT = Math.log(CONF / (1 - CONF));
const WARMUP_ROUNDS = 3;
const CALLS_PER_SAMPLE = 4; // browsers round the clock to 0.1 ms

export async function runBenchmark({ exports, baselines, model, rounds }) {
  ort.env.wasm.numThreads = 1;
  const frame = await createImageBitmap(await (await fetch("frame.png")).blob());
  const candidates = {};
  for (const [name, settings] of Object.entries(exports)) {
    const detector = await load(...settings);
    candidates[name] = () => detector.detect(frame, { conf: CONF, iou: IOU });
  }
  for (const [index, name] of baselines.entries()) {
    candidates[name] = await createBaselineDetector(`${index}.onnx`, model, frame);
  }

  const results = Object.fromEntries(Object.keys(candidates).map((name) => [name, { times: [] }]));
  for (let round = -WARMUP_ROUNDS; round < rounds; round++) {
    for (const [name, detect] of Object.entries(candidates)) {
      const start = performance.now();
      for (let n = 0; n < CALLS_PER_SAMPLE; n++) results[name].boxes = await detect();
      if (round >= 0) results[name].times.push((performance.now() - start) / CALLS_PER_SAMPLE);
    }
    await new Promise(setTimeout); // lets the browser install its optimized code
  }
  return results;
}

/** An optimized onnxruntime-web pipeline: the canvas resizes, and decoding thresholds objectness first. */
async function createBaselineDetector(url, model, frame) {
  const { height, width } = model;
  const session = await ort.InferenceSession.create(url, { executionProviders: ["wasm"] });
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  const planar = session.inputNames[0] === "images";
  const area = height * width;
  const input = planar ? new Float32Array(3 * area) : new Uint8Array(3 * area);
  const feeds = {
    [session.inputNames[0]]: new ort.Tensor(input, planar ? [1, 3, height, width] : [1, height, width, 3]),
  };
  const [pixelStride, channelStride, scale] = planar ? [1, area, 1 / 255] : [3, 1, 1];
  const zoom = Math.min(width / frame.width, height / frame.height); // of a letterbox
  const drawnSize = model.heads ? [width, height] : [frame.width * zoom, frame.height * zoom];
  context.fillStyle = "rgb(114 114 114)";
  context.fillRect(0, 0, width, height);
  return async () => {
    context.drawImage(frame, 0, 0, ...drawnSize);
    const { data } = context.getImageData(0, 0, width, height);
    for (let n = 0; n < area; n++) {
      for (let c = 0; c < 3; c++) input[n * pixelStride + c * channelStride] = data[4 * n + c] * scale;
    }
    const outputs = await session.run(feeds);
    if (!model.heads) return applyNms(decodeUltralytics(outputs[session.outputNames[0]], zoom));
    const heads = session.outputNames.map((output) => outputs[output].data);
    return applyNms(model.heads.flatMap((head, index) => decodeHead(head, heads[index], planar, model.classes, frame)));
  };
}

/** Decodes [1, boxes, 6], which the graph has already selected, or [1, 4 + classes, cells]. */
function decodeUltralytics({ data, dims: [, rowCount, columnCount] }, zoom) {
  const boxes = [];
  if (columnCount === 6) {
    for (let start = 0; start < data.length && data[start + 4] > CONF; start += 6) {
      const xyxy = Array.from(data.subarray(start, start + 4), (edge) => edge / zoom);
      boxes.push({ xyxy, confidence: data[start + 4], classId: data[start + 5] });
    }
    return boxes;
  }
  for (let index = 4 * columnCount; index < rowCount * columnCount; index++) {
    if (data[index] <= CONF) continue;
    const [x, y, w, h] = [0, 1, 2, 3].map((row) => data[row * columnCount + (index % columnCount)] / zoom);
    const classId = Math.floor(index / columnCount) - 4;
    boxes.push({ xyxy: [x - w / 2, y - h / 2, x + w / 2, y + h / 2], confidence: data[index], classId });
  }
  return boxes;
}

function decodeHead({ kind, rows, columns, priors, scaleXy }, values, planar, classes, frame) {
  const sigmoid = (x) => 1 / (1 + Math.exp(-x));
  const [cellStride, fieldStride] = planar ? [1, rows * columns] : [priors.length * (5 + classes), 1];
  const boxes = [];
  for (let cell = 0; cell < rows * columns; cell++) {
    for (let anchor = 0; anchor < priors.length; anchor++) {
      const start = cell * cellStride + anchor * (5 + classes) * fieldStride;
      if (values[start + 4 * fieldStride] <= MIN_LOGIT) continue;
      const fields = Array.from({ length: 5 + classes }, (_, index) => values[start + index * fieldStride]);
      const [dx, dy, dw, dh, objectness, ...logits] = fields;
      const x = (((cell % columns) + (sigmoid(dx) - 0.5) * scaleXy + 0.5) / columns) * frame.width;
      const y = ((Math.floor(cell / columns) + (sigmoid(dy) - 0.5) * scaleXy + 0.5) / rows) * frame.height;
      const [w, h] = [Math.exp(dw) * priors[anchor][0] * frame.width, Math.exp(dh) * priors[anchor][1] * frame.height];
      const total = logits.reduce((sum, logit) => sum + Math.exp(logit), 0);
      logits.forEach((logit, classId) => {
        const confidence = sigmoid(objectness) * (kind === "region" ? Math.exp(logit) / total : sigmoid(logit));
        if (confidence > CONF) {
          boxes.push({ xyxy: [x - w / 2, y - h / 2, x + w / 2, y + h / 2], confidence, classId });
        }
      });
    }
  }
  return boxes;
}

function applyNms(candidates) {
  const getArea = ([left, top, right, bottom]) => Math.max(right - left, 0) * Math.max(bottom - top, 0);
  const computeIou = (a, b) => {
    const intersection = getArea(a.map((edge, index) => (index < 2 ? Math.max : Math.min)(edge, b[index])));
    return intersection / (getArea(a) + getArea(b) - intersection);
  };
  const kept = [];
  for (const box of candidates.sort((a, b) => b.confidence - a.confidence)) {
    if (kept.every((other) => other.classId !== box.classId || computeIou(other.xyxy, box.xyxy) <= IOU)) kept.push(box);
  }
  return kept;
}
