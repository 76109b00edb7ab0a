/* Reads requests of 32-bit fields, each followed by its classes and pixels, and answers each with a count and boxes.
 * Every buffer has its exact size, so that a sanitizer sees any access outside it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fyolo.h"

static void *read_bytes(size_t size) {
  void *content = malloc(size + !size);
  if (fread(content, 1, size, stdin) != size) exit(2);
  return content;
}

int main(void) {
  struct {
    int32_t size, start, chroma, width, height, stride, format, class_count, max_boxes, missing_workspace_bytes;
    float conf, iou;
  } r;
  for (int index = 0; fread(&r, sizeof r, 1, stdin) == 1; index++) {
    int32_t *classes = r.class_count < 0 ? NULL : (int32_t *)read_bytes(r.class_count * 4);
    char *pixels = (char *)read_bytes(r.size), *memory = (char *)malloc(index + FYOLO_WORKSPACE_BYTES);
    fyolo_box *boxes = (fyolo_box *)malloc(r.max_boxes * sizeof *boxes + !r.max_boxes);
    fyolo_frame frame = {r.size ? pixels + r.start : NULL, r.width, r.height, r.stride, (fyolo_format)r.format,
                         r.chroma < 0 ? NULL : pixels + r.chroma};
    fyolo_options options = {r.conf, r.iou, classes, classes ? r.class_count : 0};
    memset(memory, index % 2 ? 0xFF : 0x7F, index + FYOLO_WORKSPACE_BYTES);
    int32_t count = fyolo_detect(memory + index, FYOLO_WORKSPACE_BYTES - r.missing_workspace_bytes, &frame, &options, boxes, r.max_boxes);
    if (!index && fyolo_self_test(memory, FYOLO_WORKSPACE_BYTES)) return 3;
    fwrite(&count, sizeof count, 1, stdout);
    if (count > 0) fwrite(boxes, sizeof *boxes, count, stdout);
    free(classes), free(pixels), free(memory), free(boxes);
  }
  return 0;
}
