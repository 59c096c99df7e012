/* convert, merge, and distribute in a single process. */
#include "base/clock.h"
#include "commands.h"
#include "common/interrupts.h"
#include "describe.h"

static exit_code show_json(const arguments *parsed, const cs_summary *summary,
                           const cs_report *report, job_times times) {
    cs_json_writer json = {.line_depth = 1};
    cs_json_begin_object(&json, NULL);
    cs_json_put_string(&json, "output", parsed->output);
    cs_json_put_count(&json, "parameters", summary->parameters);
    cs_json_put_count(&json, "bytes", report->bytes);
    if (report->compressed_bytes > 0)
        cs_json_put_count(&json, "compressed_bytes", report->compressed_bytes);
    put_roles(&json, summary->has_role);
    put_mesh(&json, summary);
    cs_json_put_count(&json, "flushed_to_zero", report->flushed_to_zero);
    cs_json_put_count(&json, "clamped", report->clamped);
    cs_json_put_bool(&json, "dry_run", parsed->write.dry_run);
    cs_json_put_real(&json, "seconds", times.whole);
    if (times.loading > 0)
        cs_json_put_real(&json, "load_seconds", times.loading);
    cs_json_end_object(&json);
    return print_json(&json);
}

exit_code report_output(const arguments *parsed, const cs_catalog *catalog, const cs_report *report,
                        job_times times) {
    cs_summary summary = cs_catalog_summary(catalog);
    if (report->flushed_to_zero > 0)
        print_note("values too small for the dtype, rounded to zero: %s",
                   cs_count_label(report->flushed_to_zero).text);
    if (report->clamped > 0)
        print_note("values too large for the dtype, clamped: %s",
                   cs_count_label(report->clamped).text);
    if (parsed->common.json)
        return show_json(parsed, &summary, report, times);
    if (parsed->common.quiet && !parsed->write.dry_run)
        return EXIT_DONE;

    cs_label size = cs_size_label(report->bytes);
    double seconds = parsed->output ? times.whole : times.loading;
    cs_label pace =
        cs_label_printf("in %.1f s (%s/s)", seconds,
                        cs_size_label((uint64_t)((double)report->bytes / seconds)).text);
    if (parsed->write.dry_run)
        print_line("would write %s to %s", size.text, parsed->output);
    else if (parsed->output)
        print_line("wrote %s to %s %s", size.text, parsed->output, pace.text);
    else
        print_line("loaded %s into GPU memory and checked it there %s", size.text, pace.text);
    if (report->compressed_bytes > 0 && report->bytes > 0)
        print_line("compressed to %s (%.1f%%)", cs_size_label(report->compressed_bytes).text,
                   100.0 * (double)report->compressed_bytes / (double)report->bytes);
    print_line("%s parameters (%s)%s%s", cs_count_label(summary.parameters).text,
               roles_label(summary.has_role).text, summary.layout ? " on " : "",
               summary.layout ? layout_label(&summary).text : "");
    return EXIT_DONE;
}

exit_code write_alone(arguments *parsed, cs_goal goal) {
    double start = cs_now();
    cs_checkpoint *source = NULL;
    cs_plan *plan = NULL;
    cs_report report;
    parsed->plan.goal = goal;
    catch_interrupts();
    /* A single file has no config to record a tie, so it keeps whatever the source stores.
     * An adapter has to know of ties all the same. */
    bool is_lone_file = goal != CS_DISTRIBUTE && cs_is_tensor_file_name(parsed->output);
    cs_open_options options = {.ties = is_lone_file && !parsed->plan.lora ? CS_TIES_IGNORE
                                                                          : CS_TIES_COMPARE,
                               .base = parsed->base,
                               .entry = parsed->entry,
                               .init = parsed->init,
                               .no_download = parsed->write.dry_run};
    cs_status status = cs_open(&source, parsed->sources[0], &options, &parsed->common.context);
    if (status == CS_OK)
        status = cs_plan_create(&plan, source, &parsed->plan);
    if (status == CS_OK)
        status = cs_write(&report, plan, parsed->output, &parsed->write);
    exit_code code = status == CS_OK ? report_output(parsed, cs_plan_catalog(plan), &report,
                                                     (job_times){.whole = cs_now() - start})
                                     : conclude(status);
    cs_plan_free(plan);
    cs_close(source);
    return code;
}

exit_code run_convert(arguments *parsed) {
    return write_alone(parsed, CS_CONVERT);
}

exit_code run_merge(arguments *parsed) {
    return write_alone(parsed, CS_MERGE);
}
