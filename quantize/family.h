/* The model families that qrun can run, as data: what each one's config may say, and what is fixed about it. */
#pragma once

#include "format/decoder.h"
#include "quantize/tensor_names.h"

enum { MAX_SETTINGS = 20, MAX_LAYOUTS = 3 };

/* Something that a family reads from its config. Keys that are no setting of the family mean nothing to it. */
typedef struct {
    const char *name;
    const char *fallback; /* as JSON: what transformers, or the family's own code, assumes without the key */
    const char *keys[2];  /* the first that the config has counts; left out, the key is the name */
} setting;

typedef struct {
    const char *model_types[3];

    /* The first is transformers' own, whose names rules may use for any of them. */
    const tensor_names *layouts[MAX_LAYOUTS];

    setting settings[MAX_SETTINGS]; /* they add to common_settings, or replace those of the same name */
    const char *required[8][2];     /* keys, each with the one value that is implemented, as JSON */

    double rope_theta;            /* its fallback; 0 for a family without RoPE */
    double windowed_rope_theta;   /* likewise, if layers with a window have a table of their own */
    const char *rope_types[2][2]; /* a family's own name for a scaling, and the usual one */
    bool partial_rope;

    norm_kind norm;
    bool norm_adds_one, head_norms_follow_rope;
    bool plain_mlp; /* without a gate */
    bool scales_embedding;
    uint32_t first_position_row;

    /* Adds the settings that follow from others, where no key states them. May be NULL. */
    bool (*infer)(const cJSON *config, cJSON *settings, qerror *err);
} family;

/* Ends with an empty one. */
extern const setting common_settings[];

/* NULL for a family that qrun cannot run. */
const family *family_named(const char *model_type);
