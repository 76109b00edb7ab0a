// Answers each line on standard input with the time of one run of the network, in ms.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";

const PAGE_BYTES = 1 << 16;
const [directory, minRegionBytes] = process.argv.slice(2);
const constants = readFileSync(`${directory}/constants`);
const regionPages = Math.ceil(Math.max(minRegionBytes, constants.length) / PAGE_BYTES);
const memory = new WebAssembly.Memory({ initial: 1 + 4 * regionPages });
const addresses = [0, 1, 2, 3].map((index) => (1 + index * regionPages) * PAGE_BYTES); // pixels, heads, workspace, constants
new Uint8Array(memory.buffer).set(constants, addresses[3]);
const imports = { env: { __linear_memory: memory } };
const { instance } = await WebAssembly.instantiate(readFileSync(`${directory}/network.wasm`), imports);

for await (const _ of createInterface({ input: process.stdin })) {
  const start = performance.now();
  instance.exports.network(...addresses);
  console.log(performance.now() - start);
}
