#include "storage/file.h"
#include "storage/staging.h"
#include "support.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* Begins a job for the scratch folder's "out", and writes the empty file `name` in it. */
static cs_staging stage(const char *name, bool overwrite, uint64_t job) {
    cs_staging staging;
    cs_path file;
    assert_ok(cs_staging_begin(&staging, scratch_path("out").text, overwrite, job));
    assert_ok(cs_path_join(&file, staging.folder.text, name));
    write_file(file.text, "", 0);
    return staging;
}

/* Only a file named "old" is an earlier output. */
static cs_status list_old(cs_names *names, const char *folder) {
    (void)folder;
    return cs_sorted_names_insert(names, "old");
}

static void publish(const char *name, bool overwrite) {
    cs_staging staging = stage(name, overwrite, cs_staging_new_job());
    assert_ok(cs_staging_commit(&staging, list_old));
    cs_staging_end(&staging);
}

/* `expected` is every entry of a folder in the scratch folder, each followed by a space. */
static void assert_entries(const char *folder, const char *expected) {
    cs_names entries;
    cs_label listing = {""};
    assert_ok(cs_folder_list(&entries, scratch_path(folder).text));
    for (size_t i = 0; i < entries.count; i++)
        listing = cs_label_printf("%s%s ", listing.text, entries.items[i]);
    cs_names_free(&entries);
    cr_assert(strcmp(listing.text, expected) == 0, "%s holds \"%s\", not \"%s\"", folder,
              listing.text, expected);
}

Test(staging, output_appears_only_at_the_commit) {
    cs_staging staging = stage("new", false, 1);
    assert_entries(".", ".out.partial-0000000000000001 ");
    assert_ok(cs_staging_commit(&staging, list_old));
    cs_staging_end(&staging);
    assert_entries(".", "out ");
    assert_entries("out", "new ");
}

Test(staging, an_unfinished_job_leaves_the_old_output_and_nothing_else) {
    publish("old", false);
    cs_staging staging = stage("new", true, 1);
    cs_staging_end(&staging);
    assert_entries(".", "out ");
    assert_entries("out", "old ");
}

Test(staging, overwriting_replaces_the_whole_folder) {
    publish("old", false);
    assert_fails(cs_staging_check(scratch_path("out").text, false), CS_REFUSED, "`overwrite`");
    assert_ok(cs_staging_check(scratch_path("out").text, true));
    publish("new", true);
    assert_entries(".", "out ");
    assert_entries("out", "new ");
}

Test(staging, an_empty_folder_is_not_taken) {
    assert_ok(cs_folder_create(scratch_path("out").text));
    assert_ok(cs_staging_check(scratch_path("out").text, false));
    publish("new", false);
    assert_entries("out", "new ");
}

Test(staging, one_file_can_be_the_output) {
    write_file(scratch_path("out").text, "old", 3);
    cs_staging staging = stage("member", true, 1);
    assert_ok(cs_staging_commit_file(&staging, "member"));
    cs_staging_end(&staging);
    assert_entries(".", "out ");
    cs_file file;
    assert_ok(cs_file_open(&file, scratch_path("out").text));
    cr_assert_eq(file.size, 0);
    cs_file_close(&file);
}

Test(staging, overwriting_does_not_follow_links_in_the_old_output) {
    publish("old", false);
    assert_ok(cs_folder_create(scratch_path("kept/inside").text));
    cr_assert_eq(symlink("../kept", scratch_path("out/link").text), 0);
    publish("new", true);
    assert_entries("kept", "inside ");
}

Test(staging, refuses_to_replace_the_current_folder_or_a_special_file) {
    cr_assert_eq(mkfifo(scratch_path("pipe").text, 0600), 0);
    assert_fails(cs_staging_check(scratch_path("pipe").text, true), CS_REFUSED, "neither a file");
    assert_ok(cs_folder_create(scratch_path("out/below").text));
    cr_assert_eq(chdir(scratch_path("out/below").text), 0);
    assert_fails(cs_staging_check(".", true), CS_REFUSED, "holds the current folder");
    assert_fails(cs_staging_check("..", true), CS_REFUSED, "holds the current folder");
}

Test(staging, checks_space_before_the_destination_exists) {
    cs_path destination = scratch_path("not/yet/there");
    assert_ok(cs_staging_check_space(destination.text, 1));
    assert_fails(cs_staging_check_space(destination.text, 9000000000000000000), CS_SYSTEM,
                 "not enough free space: needs 9000.0 PB");
    assert_entries(".", "");
}

Test(staging, of_two_jobs_the_first_to_commit_wins) {
    cs_staging slow = stage("slow", false, 1), fast = stage("fast", false, 2);
    assert_ok(cs_staging_commit(&fast, list_old));
    cs_staging_end(&fast);
    assert_entries(".out.partial-0000000000000001", "slow ");
    assert_fails(cs_staging_commit(&slow, list_old), CS_REFUSED, "already exists");
    cs_staging_end(&slow);
    assert_entries(".", "out ");
    assert_entries("out", "fast ");
}

Test(staging, the_ranks_of_one_job_share_a_folder_with_one_owner) {
    cs_staging first = stage("rank-0", false, 1), second = stage("rank-1", false, 1);
    cr_assert(first.is_owner && !second.is_owner);
    cs_staging_end(&second);
    assert_ok(cs_staging_commit(&first, list_old));
    cs_staging_end(&first);
    assert_entries("out", "rank-0 rank-1 ");
}

static void kill_a_job_for(const char *name) {
    cs_path destination = scratch_path(name);
    pid_t child = fork();
    if (child == 0) {
        cs_staging staging;
        cs_staging_begin(&staging, destination.text, false, 1);
        raise(SIGKILL);
    }
    cr_assert(child > 0 && waitpid(child, NULL, 0) == child);
}

Test(staging, clears_what_a_killed_job_left_for_the_same_destination) {
    kill_a_job_for("out");
    kill_a_job_for("outer");
    write_file(scratch_path(".out.partial-0000000000000001/half").text, "", 0);
    publish("new", false);
    assert_entries(".", ".outer.partial-0000000000000001 out ");
    assert_entries("out", "new ");
}
