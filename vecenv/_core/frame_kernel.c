/* Looks up palettes, and pools, crops and resizes frames by area. frames.py makes the tables.
 *
 * The pixels are OpenCV's because the float32 operations are, in their order: across each row and
 * then down, each product rounded before it is added, and ties to even at the end. So this file
 * must be compiled with -ffp-contract=off. Its loops are written for the compiler to vectorise,
 * once for each instruction set.
 */

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define LANES 16
#define LARGEST_SIDE 16384
#define INLINE static inline __attribute__((always_inline))

typedef Py_ssize_t Size;

/* For each output pixel along one axis: the first source pixel that it covers, and the weights of
 * that one and the next few. These `taps` lie one after the other, each padded to whole vectors. */
typedef struct {
    Size source, result, padded, taps;
    const int32_t *first;
    const float *weights;
} Axis;

typedef struct {
    const uint8_t *source;
    uint8_t *pooled, *result;
    Axis down, across;
    Size channels;
    int channels_first;
    /* Room for one source row as bytes, as words and resized, and for one output row's sums. */
    uint8_t *line;
    uint32_t *words;
    float *row, *sums;
} Job;

INLINE void pool(uint8_t *restrict pooled, const uint8_t *restrict source, Size size) {
    for (Size at = 0; at < size; at++)
        pooled[at] = source[at] > pooled[at] ? source[at] : pooled[at];
}

INLINE void add_tap(float *restrict row, const uint32_t *restrict words, int shift,
                    const float *restrict weights, Size padded, int is_first) {
    for (Size x = 0; x < (padded & -LANES); x++) {
        const float product = (int32_t)(words[x] >> shift & 255) * weights[x];
        row[x] = is_first ? product : row[x] + product;
    }
}

/* Each output pixel's source bytes are fetched four at a time, and the lanes of a vector find
 * theirs by a shift. That needs no shuffle, and so serves any ratio, in gray and in colour. */
INLINE void resize_row(const Job *job, const uint8_t *restrict source) {
    const Size channels = job->channels, padded = job->across.padded, width = job->across.result;
    const int32_t *restrict first = job->across.first;
    uint8_t *restrict line = job->line;
    uint32_t *restrict words = job->words;

    memcpy(line, source, job->across.source * channels);
    for (Size tap = 0, byte = 0; tap < job->across.taps; tap++) {
        const float *weights = job->across.weights + tap * padded;
        for (Size channel = 0; channel < channels; channel++, byte++) {
            if (byte % 4 == 0) {
                const uint8_t *bytes = line + byte;
#pragma GCC unroll 4
                for (Size x = 0; x < width; x++) memcpy(words + x, bytes + first[x], 4);
            }
            add_tap(job->row + channel * padded, words, 8 * (byte % 4), weights, padded, !tap);
        }
    }
}

/* From 2^23 on a float holds no fraction, so adding that rounds, with ties to even. */
INLINE void write_rounded(uint8_t *restrict out, Size stride, const float *restrict sums,
                          Size width) {
    for (Size x = 0; x < width; x++) out[x * stride] = (uint8_t)(int32_t)(sums[x] + 0x1p23f);
}

INLINE void run(const Job *job) {
    const Size channels = job->channels, height = job->down.result, width = job->across.result;
    const Size padded = job->across.padded, row_size = job->across.source * channels;
    const uint8_t *source = job->pooled ? job->pooled : job->source;
    float *sums = job->sums;

    if (job->pooled) pool(job->pooled, job->source, job->down.source * row_size);
    const uint8_t *resized = NULL;
    for (Size y = 0; y < height; y++) {
        memset(sums, 0, channels * padded * sizeof(float));
        for (Size tap = 0; tap < job->down.taps; tap++) {
            const float weight = job->down.weights[tap * job->down.padded + y];
            const Size source_y = job->down.first[y] + tap;
            if (weight == 0 || source_y >= job->down.source) break;
            /* Two output rows may share a source row, and most of Atari's repeat the one above. */
            const uint8_t *wanted = source + source_y * row_size;
            if (wanted != resized && (!resized || memcmp(wanted, resized, row_size)))
                resize_row(job, wanted);
            resized = wanted;
            const float *row = job->row;
#pragma GCC ivdep
            for (Size x = 0; x < (channels * padded & -LANES); x++) sums[x] += weight * row[x];
        }
        for (Size channel = 0; channel < channels; channel++) {
            const float *own = sums + channel * padded;
            if (job->channels_first || channels == 1)
                write_rounded(job->result + (channel * height + y) * width, 1, own, width);
            else
                write_rounded(job->result + y * width * 3 + channel, 3, own, width);
        }
    }
}

static void run_baseline(const Job *job) { run(job); }
#ifdef __x86_64__
__attribute__((target("avx2"))) static void run_avx2(const Job *job) { run(job); }
__attribute__((target("avx512f,avx512bw"))) static void run_avx512(const Job *job) { run(job); }
#endif

/* Those that this processor can run, from the plainest on. */
static void (*variants[3])(const Job *);
static int variant_count;

/* Whether the tables have the sizes that the axis needs, and point into the source. */
static int fits(Axis *axis, Size first_bytes, Size weight_bytes, Size unit) {
    if (axis->source < 1 || axis->source > LARGEST_SIDE) return 0;
    if (axis->result < 1 || axis->result > LARGEST_SIDE) return 0;
    axis->padded = (axis->result + LANES - 1) / LANES * LANES;
    axis->taps = weight_bytes / (4 * axis->padded);
    if (first_bytes != 4 * axis->result || axis->taps < 1 || axis->taps > LARGEST_SIDE) return 0;
    for (Size at = 0; at < axis->result; at++)
        if (axis->first[at] < 0 || axis->first[at] >= axis->source * unit) return 0;
    return 1;
}

/* 0 if there is no memory. The line has room for the last taps to read past its end. */
static int run_with_room(Job *job, int variant) {
    const Size padded = job->across.padded, floats = job->channels * padded;
    const Size line_size = (job->across.source + job->across.taps) * job->channels + 4;
    void *room = calloc(4 * (2 * floats + padded) + line_size + 64, 1);
    if (!room) return 0;
    job->row = (float *)(((uintptr_t)room + 63) & -64);
    job->sums = job->row + floats;
    job->words = (uint32_t *)(job->sums + floats);
    job->line = (uint8_t *)(job->words + padded);
    variants[variant](job);
    free(room);
    return 1;
}

static PyObject *resize(PyObject *module, PyObject *arguments) {
    Job job = {0};
    Axis *down = &job.down, *across = &job.across;
    Py_buffer source, result, pooled = {0};
    Size sizes[4];
    int variant, is_done = 0;
    if (!PyArg_ParseTuple(arguments, "(i(nny#y#)(nny#y#)np)y*w*|w*", &variant,
                          &down->source, &down->result, &down->first, sizes, &down->weights,
                          sizes + 1, &across->source, &across->result, &across->first, sizes + 2,
                          &across->weights, sizes + 3, &job.channels, &job.channels_first,
                          &source, &result, &pooled))
        return NULL;
    job.source = source.buf, job.result = result.buf, job.pooled = pooled.buf;

    if (variant < 0 || variant >= variant_count || (job.channels != 1 && job.channels != 3) ||
        !fits(down, sizes[0], sizes[1], 1) || !fits(across, sizes[2], sizes[3], job.channels)) {
        PyErr_SetString(PyExc_ValueError, "The plan does not hold together.");
    } else if (source.len != down->source * across->source * job.channels ||
               result.len != down->result * across->result * job.channels ||
               (pooled.obj && pooled.len != source.len)) {
        PyErr_Format(PyExc_ValueError, "The frames must be %zdx%zdx%zd bytes, and the result "
                     "%zdx%zdx%zd.", down->source, across->source, job.channels, down->result,
                     across->result, job.channels);
    } else {
        Py_BEGIN_ALLOW_THREADS
        is_done = run_with_room(&job, variant);
        Py_END_ALLOW_THREADS
        if (!is_done) PyErr_NoMemory();
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&result);
    PyBuffer_Release(&pooled);
    return is_done ? Py_NewRef(Py_None) : NULL;
}

/* 0 if the palette lacks one of the frame's numbers. */
static int look_up_rows(const int16_t *restrict palette, const uint8_t *restrict numbers,
                        uint8_t *restrict grays, Size size, Size width) {
    int all_bits = 0;
    for (Size row = 0; row < size; row += width) {
        if (row && !memcmp(numbers + row, numbers + row - width, width)) {
            memcpy(grays + row, grays + row - width, width);
            continue;
        }
        for (Size at = row; at < row + width; at++) {
            all_bits |= palette[numbers[at]];
            grays[at] = palette[numbers[at]];
        }
    }
    return all_bits >= 0;
}

static PyObject *look_up(PyObject *module, PyObject *arguments) {
    Py_buffer palette, numbers, grays;
    Size width;
    int is_known = -1;
    if (!PyArg_ParseTuple(arguments, "y*y*w*n", &palette, &numbers, &grays, &width)) return NULL;
    if (palette.len != 512 || width < 1 || numbers.len % width || grays.len != numbers.len) {
        PyErr_SetString(PyExc_ValueError, "It takes 256 int16s, and two frames of the same rows.");
    } else {
        Py_BEGIN_ALLOW_THREADS
        is_known = look_up_rows(palette.buf, numbers.buf, grays.buf, numbers.len, width);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&palette);
    PyBuffer_Release(&numbers);
    PyBuffer_Release(&grays);
    return is_known < 0 ? NULL : PyBool_FromLong(is_known);
}

static PyMethodDef methods[] = {
    {"resize", resize, METH_VARARGS,
     "resize(plan, source, result[, pooled])\n\n`pooled` becomes the maximum of itself and "
     "`source`, and is resized in its place."},
    {"look_up", look_up, METH_VARARGS,
     "look_up(palette, numbers, grays, width)\n\nFalse if an entry that it needs is negative."},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "frame_kernel", NULL, -1, methods};

PyMODINIT_FUNC PyInit_frame_kernel(void) {
    variant_count = 0;
    variants[variant_count++] = run_baseline;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) variants[variant_count++] = run_avx2;
    if (__builtin_cpu_supports("avx512bw")) variants[variant_count++] = run_avx512;
#endif
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "VARIANTS", variant_count) < 0) Py_CLEAR(module);
    return module;
}
