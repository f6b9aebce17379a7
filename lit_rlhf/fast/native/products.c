// Products of few rows with weights in panels, [panels, depth, PANEL]. `packed_product` takes weights that `pack` has
// laid out beforehand, and `product` lays them out as it goes.
#include "kernels.h"

// A block of rows with about this many floats stays in a core's own cache.
enum { CACHED_FLOATS = 1 << 16 };

idx panel_width(void) { return PANEL; }

// Four rows of four floats at `from`, transposed, go to four rows of a panel.
INLINE void transpose_quads(const float *from, idx row, float *to) {
    typedef int32_t order __attribute__((vector_size(16)));
    quad a = *(quad *)from, b = *(quad *)(from + row), c = *(quad *)(from + 2 * row), d = *(quad *)(from + 3 * row);
    quad first = __builtin_shuffle(a, b, (order){0, 4, 1, 5}), second = __builtin_shuffle(c, d, (order){0, 4, 1, 5});
    quad third = __builtin_shuffle(a, b, (order){2, 6, 3, 7}), fourth = __builtin_shuffle(c, d, (order){2, 6, 3, 7});
    *(quad *)to = __builtin_shuffle(first, second, (order){0, 1, 4, 5});
    *(quad *)(to + PANEL) = __builtin_shuffle(first, second, (order){2, 3, 6, 7});
    *(quad *)(to + 2 * PANEL) = __builtin_shuffle(third, fourth, (order){0, 1, 4, 5});
    *(quad *)(to + 3 * PANEL) = __builtin_shuffle(third, fourth, (order){2, 3, 6, 7});
}

// Lay out [depth, width] as panels, where `width` is a whole number of them. Entry (k, n) is at from[k × row + n × column].
static void lay_out(const float *from, idx row, idx column, idx depth, idx width, float *panels) {
    if (column == 1) {
        for (idx k = 0; k < depth; k++)
            for (idx n = 0; n < width; n += PANEL) {
                __builtin_prefetch(from + (k + 8) * row + n);
                memcpy(panels + n * depth + k * PANEL, from + k * row + n, 4 * PANEL);
            }
        return;
    }
    for (idx n = 0; n < width; n += 4) {
        float *to = panels + n / PANEL * PANEL * depth + n % PANEL;
        idx k = 0;
        for (; row == 1 && k + 4 <= depth; k += 4) {
            __builtin_prefetch(from + (n + 4 + k / 4 % 4) * column + k);
            transpose_quads(from + n * column + k, column, to + k * PANEL);
        }
        for (; k < depth; k++)
            for (idx i = 0; i < 4; i++) to[k * PANEL + i] = from[k * row + (n + i) * column];
    }
}

// Lay out weights [width, depth], whose entry (n, k) is at weights[n × row + k × column]. The last panel is padded.
void pack(const float *weights, idx width, idx depth, idx row, idx column, float *panels) {
    idx whole = width / PANEL * PANEL;
#pragma omp parallel for schedule(static)
    for (idx start = 0; start < whole; start += PANEL)
        lay_out(weights + start * row, column, row, depth, PANEL, panels + start * depth);
    for (idx k = 0; whole < width && k < depth; k++)
        for (idx n = whole; n < whole + PANEL; n++)
            panels[whole * depth + k * PANEL + n - whole] = n < width ? weights[n * row + k * column] : 0;
}

// out [rows, width] = x [rows, depth] × panels + bias, where `width` is that of the padded panels. For each block of
// rows the weights come from memory once, and the next panel arrives while this one is multiplied.
void packed_product(const float *x, const float *panels, const float *bias, float *out, idx rows, idx depth, idx width) {
    idx block = round_up(most(CACHED_FLOATS / depth, 48), TILE_ROWS);
#pragma omp parallel for schedule(static) collapse(2)
    for (idx first = 0; first < rows; first += block)
        for (idx start = 0; start < width; start += PANEL) {
            idx count = least(block, rows - first);
            float *to = out + first * width + start;
            const float *panel = panels + start * depth;
            for (idx i = 0; bias && i < count; i++) memcpy(to + i * width, bias + start, 4 * PANEL);
            panel_product(count, (Left){x + first * depth, depth, 1}, panel, PANEL, depth, to, width, !!bias,
                          panel + PANEL * depth);
        }
}

// A group of this many columns, to this depth, is laid out at a time. It stays in a core's own cache, and a tile of
// the left factor in the innermost one.
enum { GROUP = 96, GROUP_DEPTH = 576 };

// One tile of rows times all of a group's panels. It is a function of its own so that the tile gets all registers.
static __attribute__((noinline)) void panels_product(idx rows, Left a, const float *panels, idx depth, idx width, float *c,
                                                     idx c_row, int adds) {
    for (idx n = 0; n < width; n += PANEL)
        if (a.column == 1) panel_product(rows, (Left){a.data, a.row, 1}, panels + n * depth, PANEL, depth, c + n, c_row, adds, NULL);
        else panel_product(rows, a, panels + n * depth, PANEL, depth, c + n, c_row, adds, NULL);
}

// The rows are cut into this many parts, so that the threads get equal numbers of groups and parts.
static idx row_parts(idx groups, idx threads) {
    idx parts = 1;
    while (groups < 8 * threads && groups * parts % threads) parts++;
    return parts;
}

// out [rows, width] = left [rows, depth] × right [depth, width], where `width` is a whole number of panels. Each sum
// runs over the depth in order, so the result does not depend on the number of threads.
int product(const float *left, idx left_row, idx left_column, const float *right, idx right_row, idx right_column,
            float *out, idx rows, idx depth, idx width, idx threads) {
    idx layers = (depth + GROUP_DEPTH - 1) / GROUP_DEPTH, layer = round_up((depth + layers - 1) / layers, 4);
    idx parts = row_parts((width + GROUP - 1) / GROUP, threads), share = round_up((rows + parts - 1) / parts, TILE_ROWS);
    int failed = 0;
#pragma omp parallel reduction(| : failed)
    {
        float *panels = scratch(GROUP * layer);
        failed |= !panels;
#pragma omp for schedule(dynamic) collapse(2)
        for (idx first = 0; first < rows; first += share)
            for (idx start = 0; start < width; start += GROUP)
                for (idx k = 0; panels && k < depth; k += layer) {
                    idx columns = least(GROUP, width - start), deep = least(layer, depth - k);
                    lay_out(right + k * right_row + start * right_column, right_row, right_column, deep, columns, panels);
                    for (idx i = first, end = least(first + share, rows); i < end; i += TILE_ROWS) {
                        Left own = {left + i * left_row + k * left_column, left_row, left_column};
                        panels_product(least(TILE_ROWS, end - i), own, panels, deep, columns, out + i * width + start,
                                       width, k > 0);
                    }
                }
        free(panels);
    }
    return failed;
}
