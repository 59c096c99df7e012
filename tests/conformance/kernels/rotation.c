#include "trial.h"

static void reference_rotate(array *x, const array *positions, const array *turns,
                             const cs_rotation *rotation) {
    int64_t half = rotation->width / 2;
    for (int64_t token = 0; token < x->rows; token++) {
        int64_t position = (int64_t)at(positions, 0, token);
        for (int64_t pair = 0; pair < rotation->heads * half; pair++) {
            int64_t i = pair % half, low = pair / half * rotation->head_stride + i;
            double cosine = at(turns, position, i);
            double sine = at(turns, position, half + i) * (rotation->backward ? -1 : 1);
            double a = at(x, token, low), b = at(x, token, low + half);
            double slack = fp32_error(2) * (fabs(a) + fabs(b));
            expect(x, token, low, a * cosine - b * sine, slack);
            expect(x, token, low + half, b * cosine + a * sine, slack);
        }
    }
}

static void check_rotate(trial *t) {
    enum { POSITIONS = 11 };
    cs_rotation rotation = {.dtype = t->dtype,
                            .tokens = t->sizes[0],
                            .heads = t->sizes[1],
                            .width = t->sizes[2],
                            .backward = option(t, "backward")};
    rotation.head_stride = vary_stride(t, "unturned", rotation.width);
    int64_t width = rotation.heads * rotation.head_stride;
    rotation.stride = vary_stride(t, "padding", width);
    array *x = padded_input(t, "x", t->dtype, rotation.tokens, width, rotation.stride);
    array *turns = random_array(t, "turns", CS_F32, POSITIONS, rotation.width);
    array *positions = output(t, "positions", CS_I32, 1, rotation.tokens);
    for (int64_t token = 0; token < rotation.tokens; token++)
        set(positions, 0, token, (double)below(t, POSITIONS));
    rotation.x = x->device;
    rotation.positions = positions->device;
    rotation.turns = turns->device;
    reference_rotate(x, positions, turns, &rotation);
    RUN(t, t->device->math->rotate(t->device, &rotation));
}

/* Tokens, heads, width. */
static const int64_t shapes[][MAX_SIZES] = {
    {10, 3, 22}, {0, 2, 8},   {1, 1, 2},   {21, 2, 16},
    {18, 5, 64}, {3, 9, 128}, {2, 2, 530}, {2060, 2, 6},
};

const operation rotation_operations[] = {MATH_OPERATION(rotate, shapes, 3), {0}};
