/* The driver, and each GPU on its own: what it is, its copies, and its kernels against the CPU's.
 */
#include "doctor.h"

#include "base/memory.h"
#include "common/processes.h"

#include <string.h>

#define MOST_COMPARISONS 1024
#define SHOWN_DIFFERENCES 8 /* for a GPU; the JSON has them all */
#define REMEDY                                                                                     \
    "try another GPU or another driver, and look for Xid errors in dmesg; if all fail alike, it "  \
    "is a bug to report"

/* ---- The driver ---- */

typedef struct {
    int cuda_version; /* the newest that the driver supports, or 0 */
    int gpus;         /* that can be used */
    bool is_present;  /* the machine has a GPU, so whatever keeps it from being used is a fault */
} driver_probe;

static cs_status probe_driver(void *data) {
    driver_probe *found = data;
    announce("looking for GPUs");
    found->is_present = cs_machine_has_gpu();
    return cs_gpu_count(&found->gpus, &found->cuda_version);
}

static void report_driver(doctor *self, int cuda_version) {
    char release[32] = "";
    FILE *file = fopen("/sys/module/nvidia/version", "r");
    if (file && fgets(release, sizeof release, file))
        release[strcspn(release, "\n")] = '\0';
    if (file)
        fclose(file);
    cs_label cuda = cs_label_printf("%d.%d", cuda_version / 1000, cuda_version % 1000 / 10);
    if (cuda_version > 0)
        show("driver", "NVIDIA%s%s, for CUDA up to %s", *release ? " " : "", release, cuda.text);
    else if (*release)
        show("driver", "NVIDIA %s is in the kernel, but its libcuda.so.1 was not reached", release);
    else
        show("driver", "none was found; only GPUs need NVIDIA's");
    cs_json_begin_object(&self->json, "driver");
    cs_json_put_string(&self->json, "version", *release ? release : NULL);
    cs_json_put_string(&self->json, "cuda", cuda_version > 0 ? cuda.text : NULL);
    cs_json_end_object(&self->json);
}

/* ---- One GPU: the work, each part in a process of its own ---- */

typedef struct {
    int index;
    cs_context context;
    cs_gpu_description description;
    cs_copy_rates copies;
    size_t count;
    cs_comparison comparisons[MOST_COMPARISONS];
} gpu_probe;

static cs_status describe_gpu(void *data) {
    gpu_probe *gpu = data;
    announce("asking what it is");
    return cs_gpu_describe(&gpu->description, gpu->index);
}

static bool announce_stage(void *user, const char *activity, uint64_t done, uint64_t total) {
    (void)user, (void)done, (void)total;
    announce("%s", activity);
    return true;
}

static cs_status try_copies(void *data) {
    gpu_probe *gpu = data;
    cs_copy_rates rates;
    CS_TRY(cs_gpu_check_copies(&rates, gpu->index, &gpu->context));
    gpu->copies = rates;
    return CS_OK;
}

static cs_status keep_comparison(void *data, const cs_comparison *comparison) {
    gpu_probe *gpu = data;
    if (gpu->count == MOST_COMPARISONS)
        return cs_fail(CS_UNSUPPORTED, "there is room for only %d comparisons", MOST_COMPARISONS);
    gpu->comparisons[gpu->count++] = *comparison;
    announce("comparing the kernels that come after %s in %s (%s)", comparison->operation,
             cs_dtype_name(comparison->dtype), comparison->sizes);
    return CS_OK;
}

static cs_status try_kernels(void *data) {
    gpu_probe *gpu = data;
    return cs_gpu_check_kernels(gpu->index, keep_comparison, gpu, &gpu->context);
}

/* ---- One GPU: the report ---- */

cs_label copies_label(const cs_copy_rates *rates) {
    return cs_label_printf("%.1f GB/s to the GPU, %.1f GB/s back, %.0f GB/s in its memory",
                           rates->upload / 1e9, rates->download / 1e9, rates->memory / 1e9);
}

void put_copies(cs_json_writer *json, const cs_copy_rates *rates) {
    if (rates->upload == 0) {
        cs_json_put_string(json, "bytes_per_s", NULL);
        return;
    }
    cs_json_begin_object(json, "bytes_per_s");
    cs_json_put_count(json, "host_to_device", (uint64_t)rates->upload);
    cs_json_put_count(json, "device_to_host", (uint64_t)rates->download);
    cs_json_put_count(json, "device_memory", (uint64_t)rates->memory);
    cs_json_end_object(json);
}

static void put_comparisons(cs_json_writer *json, const gpu_probe *gpu) {
    cs_json_begin_array(json, "comparisons");
    for (const cs_comparison *each = gpu->comparisons; each < gpu->comparisons + gpu->count;
         each++) {
        cs_json_begin_object(json, NULL);
        cs_json_put_string(json, "operation", each->operation);
        cs_json_put_string(json, "dtype", each->dtype ? cs_dtype_name(each->dtype) : NULL);
        cs_json_put_string(json, "sizes", each->sizes);
        cs_json_put_string(json, "output", each->output);
        cs_json_put_real(json, "error", each->error);
        cs_json_put_real(json, "tolerance", each->tolerance);
        cs_json_put_bool(json, "ok", cs_comparison_passes(each));
        cs_json_end_object(json);
    }
    cs_json_end_array(json);
}

static void show_comparisons(doctor *self, const char *topic, const gpu_probe *gpu) {
    size_t different = 0;
    double nearest = 0;
    for (const cs_comparison *each = gpu->comparisons; each < gpu->comparisons + gpu->count;
         each++) {
        if (cs_comparison_passes(each)) {
            nearest = each->error > 0 ? CS_MAX(nearest, each->error / each->tolerance) : nearest;
        } else if (different++ < SHOWN_DIFFERENCES) {
            char finding[CS_MESSAGE_SIZE / 2];
            cs_comparison_describe(finding, sizeof finding, each);
            show_problem(self, topic, "%s", finding);
        }
    }
    if (different > 0)
        show(topic, "%zu of %zu results of kernels differ from the CPU's; " REMEDY, different,
             gpu->count);
    else if (gpu->count > 0)
        show(topic,
             "%zu results of kernels agree with the CPU's, using up to %.0f%% of the tolerance",
             gpu->count, 100 * nearest);
}

static void check_described_gpu(doctor *self, const char *topic, gpu_probe *gpu) {
    const cs_gpu_description *is = &gpu->description;
    cs_label capability = cs_label_printf("%d.%d", is->major, is->minor);
    show(topic, "%s, compute capability %s, %s, at %s", is->name, capability.text,
         cs_size_label(is->memory).text, is->bus_id);
    cs_json_put_string(&self->json, "name", is->name);
    cs_json_put_string(&self->json, "compute_capability", capability.text);
    cs_json_put_count(&self->json, "memory", is->memory);
    cs_json_put_string(&self->json, "bus_id", is->bus_id);

    if (run_isolated(try_copies, gpu, sizeof *gpu, gpu->context.timeout) == CS_OK)
        show(topic, "%s", copies_label(&gpu->copies).text);
    else
        show_problem(self, topic, "%s; " REMEDY, cs_last_error());
    put_copies(&self->json, &gpu->copies);

    cs_status status = run_isolated(try_kernels, gpu, sizeof *gpu, gpu->context.timeout);
    if (status != CS_OK) /* what is unsupported, such as a missing cuBLAS, names its own remedy */
        show_problem(self, topic, "%s%s", cs_last_error(),
                     status == CS_UNSUPPORTED ? "" : "; " REMEDY);
    show_comparisons(self, topic, gpu);
    put_comparisons(&self->json, gpu);
}

static void check_gpu(doctor *self, int index) {
    static gpu_probe gpu; /* too large for a stack */
    memset(&gpu, 0, sizeof gpu);
    gpu.index = index;
    gpu.context = (cs_context){.timeout = self->context->timeout, .progress = announce_stage};
    cs_label topic = cs_label_printf("GPU %d", index);
    cs_json_begin_object(&self->json, NULL);
    cs_json_put_count(&self->json, "index", (uint64_t)index);
    if (run_isolated(describe_gpu, &gpu, sizeof gpu, gpu.context.timeout) == CS_OK)
        check_described_gpu(self, topic.text, &gpu);
    else
        show_problem(self, topic.text, "%s", cs_last_error());
    cs_json_end_object(&self->json);
    self->own.gpu = index;
    self->own.description = gpu.description;
    self->own.copies = gpu.copies;
}

void check_gpus(doctor *self) {
    driver_probe driver = {0};
    cs_status status = run_isolated(probe_driver, &driver, sizeof driver, self->context->timeout);
    self->gpus = status == CS_OK ? driver.gpus : 0;
    report_driver(self, driver.cuda_version);
    cs_json_put_string(&self->json, "no_gpu_reason", status == CS_OK ? NULL : cs_last_error());
    if (status != CS_OK && (driver.is_present || status != CS_UNSUPPORTED))
        show_problem(self, "GPUs", "%s", cs_last_error());
    else if (status != CS_OK)
        show("GPUs", "%s", cs_last_error());

    /* In a launcher's job, each rank answers for the GPU that it would train on. */
    cs_json_begin_array(&self->json, "gpus");
    for (int index = 0; index < self->gpus; index++)
        if (self->launch.size == 1 || index == self->launch.local_rank % self->gpus)
            check_gpu(self, index);
    cs_json_end_array(&self->json);
}
