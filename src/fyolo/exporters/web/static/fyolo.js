// Object detection in a browser, a worker or Node. fyolo.d.ts documents the interface.
// Resize, network, decode and NMS are all inside model.wasm: this file only checks arguments and moves bytes.

const ALIGNMENT = 64;
const PAGE_BYTES = 65536;
const WORD_BYTES = 4;

export async function load(source = new URL("model.wasm", import.meta.url), { relaxedSimd = true } = {}) {
  const module = await compileModule(await readSource(source));
  const getSection = (name) => WebAssembly.Module.customSections(module, `fyolo.${name}`)[0];
  const [about, constants, relaxedBytes] = ["about", "constants", "relaxed"].map(getSection);
  if (!about || !constants) throw new Error("This is not a model that `fyolo export --format web` wrote.");
  const memory = new WebAssembly.Memory({ initial: 1 });
  const imports = { env: { __linear_memory: memory } };
  const relaxed = relaxedSimd && relaxedBytes && (await instantiateRelaxed(relaxedBytes, imports, memory));
  const { exports } = relaxed || (await WebAssembly.instantiate(module, imports));
  const metadata = { ...JSON.parse(new TextDecoder().decode(about)), relaxedSimd: Boolean(relaxed) };
  return new Detector(metadata, new Uint8Array(constants), memory, exports.detect);
}

/** Relaxed SIMD lets a browser read a byte above 127 as signed or as unsigned. Only unsigned gives correct results. */
async function instantiateRelaxed(bytes, imports, memory) {
  if (!WebAssembly.validate(bytes)) return null;
  const { instance } = await WebAssembly.instantiate(bytes, imports);
  instance.exports.dot(0, 255, -64);
  return new Int32Array(memory.buffer)[0] === 4 * 255 * -64 ? instance : null;
}

async function readSource(source) {
  if (source instanceof ArrayBuffer || ArrayBuffer.isView(source)) return source;
  if (globalThis.process?.versions?.node && !/^(https?|blob|data):/.test(source)) {
    const moduleName = "node:fs/promises"; // in a variable, so that bundlers do not resolve it
    const { readFile } = await import(/* webpackIgnore: true */ /* @vite-ignore */ moduleName);
    return readFile(/^file:/.test(source) ? new URL(source) : source);
  }
  const throwNetworkError = (cause) => {
    throw new Error(`${source} could not be downloaded. Check the connection, and try again.`, { cause });
  };
  const response = await fetch(source).catch(throwNetworkError);
  if (!response.ok) throw new Error(`${source} could not be fetched: the server answered ${response.status}.`);
  return response.arrayBuffer().catch(throwNetworkError);
}

async function compileModule(bytes) {
  try {
    return await WebAssembly.compile(bytes);
  } catch (cause) {
    const requirement = "WebAssembly SIMD (Chrome 91, Firefox 105, Safari 16.4 or Node 18, and later)";
    throw new Error(`The model could not be compiled. It must be a complete model.wasm, and it needs ${requirement}.`, {
      cause,
    });
  }
}

class Detector {
  #about;
  #memory;
  #detect;
  #addresses; // of each memory region
  #context;

  constructor(about, constants, memory, detect) {
    this.names = Object.freeze(about.names);
    this.width = about.width;
    this.height = about.height;
    this.precision = about.precision;
    this.relaxedSimd = about.relaxedSimd;
    [this.#about, this.#memory, this.#detect] = [about, memory, detect];
    const workspace = alignAddress(constants.length);
    const request = workspace + about.workspaceBytes;
    const classes = request + about.request.length * WORD_BYTES;
    const results = alignAddress(classes + about.names.length * WORD_BYTES);
    this.#addresses = { constants: 0, workspace, request, classes, results };
    this.#writeBytes(constants, this.#addresses.constants);
  }

  detect(source, { conf = 0.25, iou = 0.45, maxDet = 300, classes = null } = {}) {
    if (!(conf >= 0 && conf <= 1 && iou >= 0 && iou <= 1 && maxDet >= 1)) {
      throw new RangeError(`conf (${conf}) and iou (${iou}) must be from 0 to 1, and maxDet (${maxDet}) at least 1.`);
    }
    const classFilter = classes === null ? null : this.#resolveClassIds(classes);
    const { data, format, stride, height, width } = this.#validateFrame(source);
    if (classFilter?.length === 0) return []; // to the compiled code, an empty filter means all classes

    const { request: fields, resultWords, maxBoxes } = this.#about;
    const addresses = this.#addresses;
    const boxLimit = Math.min(Math.floor(maxDet), maxBoxes);
    const pixels = alignAddress(addresses.results + boxLimit * resultWords * WORD_BYTES);
    this.#writeBytes(data, pixels);
    const floats = new Float32Array(this.#memory.buffer);
    const integers = new Int32Array(this.#memory.buffer);
    const getFieldIndex = (name) => addresses.request / WORD_BYTES + fields.indexOf(name);
    floats[getFieldIndex("conf")] = conf;
    floats[getFieldIndex("iou")] = iou;
    integers[getFieldIndex("most")] = boxLimit;
    integers[getFieldIndex("classes")] = classFilter?.length ?? 0;
    integers.set(classFilter ?? [], addresses.classes / WORD_BYTES);

    this.#detect(
      addresses.workspace,
      addresses.constants,
      pixels,
      0,
      format,
      stride,
      height,
      width,
      addresses.request,
      addresses.classes,
      addresses.results,
    );

    return Array.from({ length: integers[getFieldIndex("count")] }, (_, n) => {
      const row = addresses.results / WORD_BYTES + n * resultWords;
      const classId = integers[row + 5];
      return {
        xyxy: [...floats.subarray(row, row + 4)],
        confidence: floats[row + 4],
        classId,
        name: this.names[classId],
      };
    });
  }

  #resolveClassIds(classes) {
    const requested = typeof classes === "object" ? [...classes] : [classes];
    const matches = (each, id) => each === id || each === this.names[id];
    for (const each of requested) {
      if (!this.names.some((_, id) => matches(each, id))) {
        throw new RangeError(
          `The model has no class ${JSON.stringify(each)}. Its classes are: ${this.names.join(", ")}.`,
        );
      }
    }
    return [...this.names.keys()].filter((id) => requested.some((each) => matches(each, id)));
  }

  /** The compiled code has no bounds checks, so all of its inputs are validated here. */
  #validateFrame(source) {
    const pixels = source?.data ? source : this.#readPixels(source);
    const { data, width, height, format = "rgba" } = pixels;
    const formats = Object.keys(this.#about.pixelBytes);
    if (!formats.includes(format))
      throw new RangeError(`Invalid format "${format}". Choose from ${formats.join(", ")}.`);
    if (!ArrayBuffer.isView(data) || data.BYTES_PER_ELEMENT !== 1) {
      throw new TypeError("Pixels must be bytes from 0 to 255, in a Uint8Array or a Uint8ClampedArray.");
    }
    this.#checkSize(width, height);
    if (this.#about.pixelBytes[format] === 2 && width % 2) {
      throw new RangeError(`The width of a ${format} frame must be even, not ${width}.`);
    }
    const rowBytes = width * this.#about.pixelBytes[format];
    const { stride = rowBytes } = pixels;
    const fits = data.length >= (height - 1) * stride + rowBytes && data.length <= height * stride;
    if (!Number.isInteger(stride) || stride < rowBytes || !fits) {
      const layout = `${height} rows of ${width} ${format} pixels, ${stride} bytes apart`;
      throw new RangeError(`${data.length} bytes are not ${layout}. Check the size, format and stride.`);
    }
    return { data, format: formats.indexOf(format), stride, height, width };
  }

  #readPixels(source) {
    const width = source?.videoWidth ?? source?.naturalWidth ?? source?.displayWidth ?? source?.width;
    const height = source?.videoHeight ?? source?.naturalHeight ?? source?.displayHeight ?? source?.height;
    if (width === undefined || typeof OffscreenCanvas === "undefined") {
      throw new TypeError("Pass an image, a video, a canvas, or pixels as { data, width, height }.");
    }
    if (!width || !height || source.readyState < 2 || source.complete === false) {
      throw new RangeError("The source has no frame yet. Wait for image.decode(), or for a video's loadeddata event.");
    }
    this.#checkSize(width, height);
    this.#context ??= new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
    const { canvas } = this.#context;
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    this.#context.globalCompositeOperation = "copy"; // or the last frame would show through a transparent one
    this.#context.drawImage(source, 0, 0, width, height);
    return this.#context.getImageData(0, 0, width, height);
  }

  #checkSize(width, height) {
    const { maxSide } = this.#about;
    if (![width, height].every((side) => Number.isInteger(side) && side >= 1 && side <= maxSide)) {
      throw new RangeError(`The image is ${width}x${height}. Each side must be from 1 to ${maxSide} pixels.`);
    }
  }

  #writeBytes(bytes, address) {
    const missing = address + bytes.length - this.#memory.buffer.byteLength;
    if (missing > 0) this.#memory.grow(Math.ceil(missing / PAGE_BYTES));
    new Uint8Array(this.#memory.buffer).set(bytes, address);
  }
}

function alignAddress(address) {
  return Math.ceil(address / ALIGNMENT) * ALIGNMENT;
}
