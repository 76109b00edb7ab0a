/** Rows of bytes, top row first. An `ImageData` is one. */
export interface Pixels {
  data: Uint8Array | Uint8ClampedArray;
  width: number;
  height: number;
  /** Default: "rgba". */
  format?: "rgba" | "bgra" | "rgb" | "bgr" | "grey" | "yuyv" | "uyvy";
  /** Bytes from the start of one row to the next. Default: packed rows. */
  stride?: number;
}

export interface Options {
  /** The confidence threshold. Scores must exceed it. Default: 0.25. */
  conf?: number;
  /** The IoU threshold of per-class NMS. Default: 0.45. */
  iou?: number;
  /** The maximum number of boxes. Default: 300. */
  maxDet?: number;
  /** Keep only these classes, by name or id. Default: all. */
  classes?: Iterable<string | number> | string | number | null;
}

export interface Detection {
  /** In the pixels of the source. */
  xyxy: [left: number, top: number, right: number, bottom: number];
  confidence: number;
  classId: number;
  name: string;
}

export interface Detector {
  /** Class names, by `classId`. */
  readonly names: readonly string[];
  /** The network's input size. Sources of any size are resized to it. */
  readonly width: number;
  readonly height: number;
  readonly precision: "fp32" | "int8";
  /** Whether the faster INT8 code is in use. It gives the same boxes. */
  readonly relaxedSimd: boolean;
  /** Detect objects on the calling thread, in descending confidence. In Node, `source` must be `Pixels`. */
  detect(source: Pixels | CanvasImageSource, options?: Options): Detection[];
}

/**
 * @param source The URL or the bytes of a model.wasm; in Node, also its path. Default: the one beside this module.
 * @param options.relaxedSimd Whether to use relaxed SIMD where it is exact. Default: true.
 */
export function load(source?: string | URL | BufferSource, options?: { relaxedSimd?: boolean }): Promise<Detector>;
