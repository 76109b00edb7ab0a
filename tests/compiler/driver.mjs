// driver.c for WebAssembly, which has no guard pages: a buffer's neighbors are checked after the call instead.
import { readFileSync } from "node:fs";

const GUARD = 1 << 16, PAGE = 1 << 16, FILLER = 0xa5;
const [object, name] = process.argv.slice(2);
const memory = new WebAssembly.Memory({ initial: 1 });
const { instance } = await WebAssembly.instantiate(readFileSync(object), { env: { __linear_memory: memory } });

const input = readFileSync(0);
let position = 0;
const readBytes = (size) => input.subarray(position, (position += size));
const readInt32 = () => readBytes(4).readInt32LE();

for (let calls = readInt32(); calls > 0; calls--) {
  const [, bufferCount, argumentCount] = [readInt32(), readInt32(), readInt32()];
  let end = GUARD;
  const buffers = Array.from({ length: bufferCount }, () => {
    const [size, writable, start] = [readInt32(), readInt32(), end];
    end += size + GUARD;
    return { start, writable, content: readBytes(size) };
  });
  memory.grow(Math.max(0, Math.ceil((end - memory.buffer.byteLength) / PAGE)));
  const bytes = Buffer.from(memory.buffer, 0, end).fill(FILLER);
  for (const { start, content } of buffers) bytes.set(content, start);
  const expected = Buffer.from(bytes);

  const readArgument = () => (buffers[readInt32()]?.start ?? 0) + readInt32();
  instance.exports[name](...Array.from({ length: argumentCount }, readArgument));

  for (const { start, content } of buffers.filter((buffer) => buffer.writable)) {
    expected.set(bytes.subarray(start, start + content.length), start);
    process.stdout.write(expected.subarray(start, start + content.length));
  }
  if (!bytes.equals(expected)) throw new Error("a write outside the writable buffers");
}
