/* How one tensor is divided, on any mesh. Boxes are computed from this when they are needed.
 *
 * Along each axis of the mesh, a tensor is split, is confined to an index or two, or is repeated.
 * To a tensor that is neither split nor confined along ep, that axis is more dp: where dp splits
 * it, it does so into dp * ep shares. */
#ifndef CS_LAYOUT_SPLIT_H
#define CS_LAYOUT_SPLIT_H

#include "base/json_read.h"
#include "base/json_write.h"
#include "layout/box.h"
#include "layout/mesh.h"

#define CS_NO_DIM (-1)

/* The fields are narrow because every tensor of a catalog has room for one on each axis. */
typedef struct {
    uint8_t axis;
    int8_t dim; /* the dimension that the axis splits, or CS_NO_DIM */
    /* With CS_NO_DIM: the only indices of the axis that have the tensor. They are the same unless
     * two stages share it, as they do an embedding that is tied to the head. */
    uint16_t first, last;
} cs_axis_placement;

/* A zeroed split repeats the tensor on every rank. */
typedef struct {
    /* One for each axis along which the tensor is not repeated, in the order of the dimensions.
     * Where several split one dimension, each divides the share that the one before it leaves. */
    int count;
    cs_axis_placement placements[CS_AXIS_COUNT];

    /* For an attention or fused weight. `section_axis` is the first to split its dimension, and
     * does so section by section, and by whole heads unless `head_size` is 0. */
    uint8_t section_axis, section_count;
    bool repeat[CS_MAX_SECTIONS]; /* KV heads: with fewer heads than ranks, each is repeated */
    int64_t sections[CS_MAX_SECTIONS];
    int64_t head_size;
} cs_split;

/* ---- Describing a split (split.c) ---- */

/* Dimension 0 by each axis in turn. */
cs_split cs_split_storage(const cs_shape *shape, cs_mesh mesh);
/* These three take an axis along which the tensor is still repeated. The first nests it inside the
 * axes that already split `dim`, and the second puts it outside them. */
void cs_split_add(cs_split *split, cs_axis axis, int dim);
void cs_split_add_outermost(cs_split *split, cs_axis axis, int dim);
void cs_split_confine(cs_split *split, cs_axis axis, int first, int last);
/* Repeats the tensor along the axis again. */
void cs_split_remove(cs_split *split, cs_axis axis);
/* NULL if the tensor is neither split nor confined along the axis. */
const cs_axis_placement *cs_split_placement(const cs_split *split, cs_axis axis);
/* The dimension that the axis splits, or CS_NO_DIM. */
int cs_split_dim(const cs_split *split, cs_axis axis);
bool cs_split_equal(const cs_split *a, const cs_split *b);

/* The mesh as the tensor sees it: with ep folded into dp, unless it is placed along ep. The two are
 * neighbours, so every rank keeps its number. */
cs_mesh cs_split_mesh(const cs_split *split, cs_mesh mesh);

/* The rest of this file trusts a split that has passed these three. They fail with CS_INVALID.
 * Fitting also removes pp and ep where the mesh lacks them, so that dp and tp alone describe a
 * split on a mesh of those two. */
cs_status cs_split_check_shape(const cs_split *split, const cs_shape *shape);
cs_status cs_split_fit_mesh(cs_split *split, cs_mesh mesh);
cs_status cs_split_check_heads(const cs_split *split, cs_mesh mesh);

/* On how many indices of the sections' axis, which has `size`, each head of one section is; and
 * the most repeated head of any section. */
int cs_section_repeats(const cs_split *split, int section, int size);
int cs_split_repeats(const cs_split *split, cs_mesh mesh);
/* The most boxes that one rank can hold. */
int cs_split_max_boxes(const cs_split *split, cs_mesh mesh);

/* ---- As text (split_json.c) ---- */

/* A token, such as "S10", names the axes that split one dimension. */
const char *cs_split_token(const cs_split *split, int dim);
cs_status cs_split_add_token(cs_split *split, const char *token, int dim);

/* A split as JSON, the same in a layout file and in a manifest:
 *
 *     ["S0", "S1"]
 *     {"split": ["S10", "R"], "on": {"pp": [0, 3]}, "sections": [64, 16, 16], "head_size": 8,
 *      "repeat": [false, true, true]}
 *
 * Reading checks it against `shape`, and fails with CS_INVALID. */
cs_status cs_split_from_json(cs_split *split, const cJSON *item, const cs_shape *shape);
void cs_split_to_json(cs_json_writer *json, const char *key, const cs_split *split, int ndim);
/* Likewise, but with an "on" even if that is empty. */
void cs_split_to_json_with_on(cs_json_writer *json, const char *key, const cs_split *split,
                              int ndim);

/* ---- What the ranks hold (holding.c) ---- */

/* Empty boxes are left out. As in DTensor, the local shape is [0] on a rank that some axis
 * confines the tensor away from. */
void cs_split_holding(cs_holding *holding, const cs_split *split, const cs_shape *shape,
                      cs_mesh mesh, int rank);
/* The rank at the first of the indices that repeat the tensor along each axis, and else where
 * `rank` is. The two have the same local tensor. */
int cs_split_twin(const cs_split *split, cs_mesh mesh, int rank);
/* The lowest rank from `rank` on that may hold a box; the mesh's size if there is none. */
int cs_split_next_holder(const cs_split *split, const cs_shape *shape, cs_mesh mesh, int rank);
/* Whether no rank's box starts or stops inside a byte, which 4- and 6-bit values can. */
bool cs_split_on_bytes(const cs_split *split, const cs_shape *shape, cs_dtype dtype, cs_mesh mesh);

/* Ranks are in one size class if their boxes of every tensor have the same sizes. To find the
 * classes, zero `changes`, which has a byte for each rank, and mark each tensor in it. Numbering
 * fills `class_of[rank - ranks.first]`, and returns the number of classes. */
void cs_size_classes_mark(uint8_t *changes, const cs_split *split, const cs_shape *shape,
                          cs_mesh mesh);
int cs_size_classes_number(int *class_of, const uint8_t *changes, cs_mesh mesh, cs_ranks ranks);

/* Which elements of the local tensor come from the flat `range` of the whole one. */
cs_range cs_holding_overlap(const cs_holding *holding, const cs_shape *shape, cs_range range);

/* Elements of a local tensor that are all originals, or all replicas of another rank's. A fused
 * weight with repeated heads has both. */
typedef struct {
    cs_range range;
    bool is_replica;
} cs_stretch;

/* The stretch with which a range of the local tensor starts. The range is not empty. */
cs_stretch cs_holding_stretch(const cs_holding *holding, cs_range range);

#endif
