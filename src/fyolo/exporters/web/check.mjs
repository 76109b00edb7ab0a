// Run from inside an export, beside a file of pixels. Prints the boxes of each build that this Node can run.

import { readFileSync } from "node:fs";
import { load } from "./fyolo.js";

const { frame, ...options } = JSON.parse(process.argv[2]);
const data = readFileSync(new URL("pixels", import.meta.url));
const results = [];
for (const relaxedSimd of [false, true]) {
  const detector = await load(undefined, { relaxedSimd });
  if (detector.relaxedSimd === relaxedSimd) results.push(detector.detect({ ...frame, data }, options));
}
console.log(JSON.stringify(results));
