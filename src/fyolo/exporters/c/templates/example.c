/* Runs the self-test, and then detects objects in an optional binary PPM image.
 *
 *     cc -O2 $prefix.c ${prefix}_example.c -o example
 *     ./example [photo.ppm [conf]]
 */
#include <stdio.h>
#include <stdlib.h>

#include "$prefix.h"

static unsigned char workspace[${PREFIX}_WORKSPACE_BYTES];
static ${prefix}_box boxes[${PREFIX}_DEFAULT_MAX_BOXES];

static int report_error(const char *message) {
  fprintf(stderr, "Error: %s\n", message);
  return EXIT_FAILURE;
}

/* Reads an integer of the PPM header and the whitespace after it, skipping comments. */
static int read_header_integer(FILE *file) {
  int value = 0;
  char comment_marker[2];
  while (fscanf(file, " %1[#]", comment_marker) == 1 && fscanf(file, "%*[^\n]") != EOF) {}
  return fscanf(file, "%5d%*c", &value) == 1 ? value : 0;
}

static unsigned char *read_ppm(const char *path, int *width, int *height) {
  FILE *file = fopen(path, "rb");
  if (!file) return NULL;
  unsigned char *pixels = NULL;
  if (getc(file) == 'P' && getc(file) == '6' && (*width = read_header_integer(file)) > 0 &&
      (*height = read_header_integer(file)) > 0 && read_header_integer(file) == 255)
    pixels = (unsigned char *)calloc(*height, *width * 3);
  if (pixels && fread(pixels, *width * 3, *height, file) != (size_t)*height) {
    free(pixels);
    pixels = NULL;
  }
  fclose(file);
  return pixels;
}

int main(int argc, char **argv) {
  const int error = ${prefix}_self_test(workspace, sizeof workspace);
  if (error) return report_error(${prefix}_error_text(error));
  fputs("The self-test passed.\n", stderr);
  if (argc < 2) return 0;

  int width, height;
  unsigned char *pixels = read_ppm(argv[1], &width, &height);
  if (!pixels) return report_error("the image is missing, or is not an 8-bit binary PPM file");
  const ${prefix}_frame frame = {pixels, width, height, 0, ${PREFIX}_RGB, NULL};
  const float conf = argc > 2 ? strtof(argv[2], NULL) : ${PREFIX}_DEFAULT_CONF;
  const ${prefix}_options options = {conf, ${PREFIX}_DEFAULT_IOU, NULL, 0};

  const int count = ${prefix}_detect(workspace, sizeof workspace, &frame, &options, boxes, ${PREFIX}_DEFAULT_MAX_BOXES);
  free(pixels);
  if (count < 0) return report_error(${prefix}_error_text(count));
  for (const ${prefix}_box *box = boxes; box < boxes + count; box++)
    printf("%g %g %g %g %g %d %s\n", box->x1, box->y1, box->x2, box->y2, box->confidence, (int)box->class_id,
        ${prefix}_class_name(box->class_id));
  return 0;
}
