/* The dialects that are written. A plan is made and checked in transformers' names, and its writer
 * then sees it through a view that the dialect builds (plan/export.c). */
#ifndef CS_DIALECT_EXPORT_H
#define CS_DIALECT_EXPORT_H

#include "models/model.h"
#include "tensor/view.h"

typedef struct {
    cs_output_format format;
    const char *name; /* the word for {format} */
    /* Adds the dialect's tensors to the view, whose source is the plan's target in the form that
     * `model` has, with its ties and with the dtypes that are to be written. The caller begins and
     * ends the view, and adds the source's path to a message. */
    cs_status (*arrange)(cs_view *view, const cs_model *model);
    /* Which of transformers' forms that is. */
    enum { CS_FROM_SAVED_FORM, CS_FROM_MEMORY_FORM } form;
    enum {
        CS_MASTERS_AS_THEY_ARE,
        CS_MASTERS_AS_WEIGHTS,   /* they replace the working weights, unless those are cast */
        CS_MASTERS_WITH_MOMENTS, /* each tensor that has moments gets one, even if it is a copy */
        CS_MASTERS_ALWAYS,       /* likewise each float that is not a buffer */
    } masters;
    /* It also takes an excerpt, or a model without rules. `model` then has no family. */
    bool takes_any_model;
} cs_exporter;

/* NULL for a format that has transformers' names as they are. */
const cs_exporter *cs_exporter_of(cs_output_format format);

/* Keeps each tensor and tie, with the prefix that the model has in memory. */
cs_status cs_export_transformers(cs_view *view, const cs_model *model);

#endif
