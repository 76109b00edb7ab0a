// Preloaded, this makes a regular file act as a V4L2 camera for FFmpeg's real reader. The file backs the mapped buffers.
// MOCK_V4L2_BUFFERS lists the buffers that each connection delivers: 'f' is a frame and 'e' has the error flag.
// After those, the camera stalls. As in the kernel's videobuf2, VIDIOC_DQBUF then blocks unless O_NONBLOCK is set.
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { BUFFER_COUNT = 8, BUFFER_BYTES = 65536 };

static struct v4l2_pix_format format = {.width = 64, .height = 48, .pixelformat = V4L2_PIX_FMT_YUYV};
static unsigned dequeued_count;

static int fail(int error) {
    errno = error;
    return -1;
}

static int dequeue_buffer(int fd, struct v4l2_buffer *buffer) {
    char kind = getenv("MOCK_V4L2_BUFFERS")[dequeued_count];
    if (!kind) return fcntl(fd, F_GETFL) & O_NONBLOCK ? fail(EAGAIN) : pause();
    buffer->index = dequeued_count++ % BUFFER_COUNT;
    buffer->bytesused = 2 * format.width * format.height;
    buffer->flags = kind == 'e' ? V4L2_BUF_FLAG_ERROR : 0;
    buffer->timestamp.tv_usec = 33333 * dequeued_count;
    return 0;
}

int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (_IOC_TYPE(request) != 'V') return syscall(SYS_ioctl, fd, request, argument);

    struct v4l2_buffer *buffer = argument;
    struct v4l2_pix_format *requested = &((struct v4l2_format *)argument)->fmt.pix;
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        ((struct v4l2_capability *)argument)->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
        return 0;
    case VIDIOC_S_FMT:
        format.width = requested->width, format.height = requested->height; // falls through
    case VIDIOC_G_FMT:
        *requested = format;
        return 0;
    case VIDIOC_G_PARM:
        ((struct v4l2_streamparm *)argument)->parm.capture.timeperframe = (struct v4l2_fract){1, 30};
        return 0;
    case VIDIOC_REQBUFS:
        ((struct v4l2_requestbuffers *)argument)->count = BUFFER_COUNT;
        return ftruncate(fd, BUFFER_COUNT * BUFFER_BYTES);
    case VIDIOC_QUERYBUF:
        buffer->length = BUFFER_BYTES, buffer->m.offset = buffer->index * BUFFER_BYTES;
        return 0;
    case VIDIOC_DQBUF:
        return dequeue_buffer(fd, buffer);
    case VIDIOC_STREAMON:
        dequeued_count = 0;
        return 0;
    case VIDIOC_G_INPUT:
        *(int *)argument = 0;
        return 0;
    case VIDIOC_ENUMINPUT:
    case VIDIOC_QBUF:
    case VIDIOC_STREAMOFF:
        return 0;
    default:
        return fail(ENOTTY);
    }
}
