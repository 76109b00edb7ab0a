// Image and video sources. Each has an `element` that displays it, `show` and `close`. Errors are shown to the user.
// Opening a source validates it without changing the page, so a failure leaves the current source in place.

const CAMERA_ERRORS = {
  NotAllowedError: "Camera access was denied. Allow it in this site's settings and try again, or open a photo or video.",
  NotFoundError: "No camera was found. Connect one, or open a photo or video.",
  NotReadableError: "The camera could not start. Another program may be using it.",
};
const NEEDS_HTTPS = "The camera needs HTTPS, or localhost. Photos and videos still work here.";
const MAX_SIDE = 4096; // the canvas size limit on an iPhone

export async function openCamera(video, facingMode) {
  if (!navigator.mediaDevices) throw new Error(isSecureContext ? CAMERA_ERRORS.NotFoundError : NEEDS_HTTPS);
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode } }).catch((error) => {
    throw new Error(CAMERA_ERRORS[error.name] ?? `The camera could not start: ${error.message}`);
  });
  const [track] = stream.getVideoTracks();
  const devices = await navigator.mediaDevices.enumerateDevices();
  const { facingMode: facing } = track.getSettings();
  return {
    element: video,
    track,
    mirrored: facing === "user",
    canFlip: Boolean(facing) && devices.filter(({ kind }) => kind === "videoinput").length > 1,
    show: () => playVideo(video, { srcObject: stream, controls: false }, CAMERA_ERRORS.NotReadableError),
    close: () => track.stop(),
  };
}

export async function openFile(photo, video, file) {
  const src = URL.createObjectURL(file);
  const errorMessage =
    `${file.name} is not a photo or video that this browser can read, or it is corrupt or truncated. ` +
    "Try a JPEG, a PNG or an H.264 MP4.";
  try {
    return await (file.type.startsWith("video/") ? openVideo(video, file, src, errorMessage) : openPhoto(photo, file, src));
  } catch (cause) {
    URL.revokeObjectURL(src);
    throw new Error(errorMessage, { cause });
  }
}

async function openVideo(video, file, src, errorMessage) {
  const probe = document.createElement("video");
  try {
    await new Promise((onloadedmetadata, onerror) => {
      Object.assign(probe, { onloadedmetadata, onerror, preload: "metadata", src });
    });
    if (!probe.videoWidth) throw new Error("Only its sound can be decoded.");
  } finally {
    probe.removeAttribute("src");
    probe.load(); // releases its decoder
  }
  return {
    element: video,
    playbackError: `${file.name} is corrupt or truncated, so it stopped playing. Copy or export it again.`,
    show: () => playVideo(video, { srcObject: null, src, controls: true }, errorMessage),
    close: () => URL.revokeObjectURL(src),
  };
}

/** The photo is shown on a canvas, because an <img> would play an animation under the boxes of its first frame. */
async function openPhoto(canvas, file, src) {
  const image = Object.assign(new Image(), { src });
  await image.decode();
  const bitmap = await captureFrame(image); // unlike decode(), this rejects a truncated file
  URL.revokeObjectURL(src);
  return {
    element: canvas,
    note: file.type === "image/gif" ? "Only the first frame of a GIF is used. Open a video to see every frame." : "",
    show() {
      Object.assign(canvas, { width: bitmap.width, height: bitmap.height }).getContext("2d").drawImage(bitmap, 0, 0);
      bitmap.close();
    },
    close: () => bitmap.close(),
  };
}

export function getSize(element) {
  return [
    element.videoWidth ?? element.naturalWidth ?? element.width,
    element.videoHeight ?? element.naturalHeight ?? element.height,
  ];
}

/** Returns the frame that `element` currently displays, with its orientation applied. */
export function captureFrame(element) {
  const [width, height] = getSize(element);
  const scale = MAX_SIDE / Math.max(width, height);
  const resizeOptions = { resizeWidth: Math.round(width * scale) || 1, resizeHeight: Math.round(height * scale) || 1 };
  return createImageBitmap(element, scale < 1 ? resizeOptions : {});
}

async function playVideo(video, properties, errorMessage) {
  await Object.assign(video, properties)
    .play()
    .catch((error) => {
      if (error.name !== "NotAllowedError") throw new Error(errorMessage); // where autoplay is off, the controls remain
    });
}
