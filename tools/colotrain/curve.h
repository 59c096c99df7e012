/* Losses over steps, in fixed memory however long the run is, and their picture. */
#ifndef COLOTRAIN_CURVE_H
#define COLOTRAIN_CURVE_H

#include "base/text.h"

#define CURVE_POINTS 512
/* It follows the opening tag of every picture. */
#define CURVE_TITLE "<title>Loss by step</title>\n<rect width='100%' height='100%' fill='white'/>\n"

/* Stands for `count` neighbouring losses. */
typedef struct {
    int64_t count;
    double step, loss; /* means */
    double least, most;
} curve_point;

/* Starts zeroed. */
typedef struct {
    curve_point points[CURVE_POINTS];
    int count;
    int halvings; /* a full point stands for 2^halvings losses */
    int64_t first_step, last_step;
} curve;

/* Steps must rise. A loss that is not finite is left out. */
void curve_add(curve *losses, int64_t step, double loss);
void draw_curves(cs_text *svg, const curve *training, const curve *held_out);

#endif
