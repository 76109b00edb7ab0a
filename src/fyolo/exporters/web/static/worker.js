// Runs detection off the main thread. Every message gets one response: the first loads the model, the others are frames.

import { load } from "./fyolo.js";

const WARM_UP_COUNT = 3; // a browser optimizes WebAssembly only once it has run, and the first image should not wait for that

let detector;

async function loadDetector() {
  detector = await load();
  for (let n = 0; n < WARM_UP_COUNT; n++) detector.detect(new ImageData(1, 1));
  return { ...detector };
}

async function handleMessage({ bitmap, options }) {
  if (!bitmap) return loadDetector();
  try {
    const startTime = performance.now();
    const boxes = detector.detect(bitmap, options);
    return { boxes, milliseconds: performance.now() - startTime, width: bitmap.width, height: bitmap.height };
  } finally {
    bitmap.close();
  }
}

onmessage = async ({ data }) => postMessage(await handleMessage(data).catch((error) => ({ error: error.message })));
