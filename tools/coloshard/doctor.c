/* doctor: what this machine has for coloshard, and whether its GPUs compute and talk correctly. */
#include "doctor.h"

#include <stdarg.h>
#include <unistd.h>

void show(const char *topic, const char *format, ...) {
    char text[CS_MESSAGE_SIZE];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    print_news("%-12s %s", topic, text);
}

void show_problem(doctor *self, const char *topic, const char *format, ...) {
    char text[CS_MESSAGE_SIZE];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    show(topic, "FAILED: %s", text);
    cs_set_error("%s: %s", topic, text);
    if (!self->has_problems)
        snprintf(self->own.problem, sizeof self->own.problem, "%s", cs_last_error());
    self->has_problems = true;
    cs_names_add(&self->problems, cs_last_error());
    if (self->launch.rank > 0)
        cs_prefix_error("rank %d on %s", self->launch.rank, self->own.host);
    if (self->is_quiet)
        print_error();
}

static exit_code sum_up(doctor *self, bool as_json) {
    cs_json_writer *json = &self->json;
    cs_json_begin_array(json, "problems");
    for (size_t i = 0; i < self->problems.count; i++)
        cs_json_put_string(json, NULL, self->problems.items[i]);
    cs_json_end_array(json);
    cs_json_put_bool(json, "ok", !self->has_problems);
    cs_json_end_object(json);
    if (as_json && print_json(json) != EXIT_DONE)
        return EXIT_FAILED;
    if (!self->has_problems) {
        show("result", "ok");
        return EXIT_DONE;
    }
    /* A launcher ends the job when any rank fails, which would cut rank 0's report short. */
    if (self->told_rank_0)
        return EXIT_DONE;
    fflush(stdout);
    if (!self->is_quiet) {
        cs_set_error("%zu of the checks failed; a bug report needs all of this output",
                     self->problems.count);
        print_error();
    }
    return EXIT_SAID_NO;
}

exit_code run_doctor(arguments *parsed) {
    doctor self = {&parsed->common.context, .json.line_depth = 4};
    /* Variables that describe no job are a finding, and the rest is then checked as if alone. */
    if (cs_launch_detect(&self.launch) != CS_OK)
        self.launch = (cs_launch){.size = 1};
    bool speaks = self.launch.rank == 0;
    self.is_quiet = parsed->common.quiet || !speaks;
    if (!speaks)
        console_mute();
    gethostname(self.own.host, sizeof self.own.host - 1);

    cs_json_begin_object(&self.json, NULL);
    report_build(&self);
    report_launcher(&self);
    report_variables(&self);
    report_modules(&self);
    check_gpus(&self);
    check_ranks(&self);
    exit_code code = sum_up(&self, parsed->common.json && speaks);
    cs_text_free(&self.json.text);
    cs_names_free(&self.problems);
    return code;
}
