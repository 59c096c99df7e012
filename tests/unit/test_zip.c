#include "support.h"
#include "torch/zip.h"
#include "torch/zip_write.h"

/* The large member is never written, so the file is sparse. */
Test(zip, has_members_beyond_4_gib) {
    const uint64_t begin = 100, large = (uint64_t)5 << 30;
    cs_path path = scratch_path("large.zip");
    cs_file file;
    assert_ok(cs_file_create(&file, path.text, 0));
    CS_SCOPED(cs_zip_writer) writer = {&file, .begin = begin};
    uint64_t hole, found;
    cs_zip_add(&writer, "a/first", "123456789", 9);
    assert_ok(cs_zip_add_hole(&hole, &writer, "a/large", large, 7));
    cs_zip_add(&writer, "a/last", "end", 4);
    assert_ok(cs_zip_finish(&writer));
    cs_file_close(&file);

    CS_SCOPED(cs_zip) zip = {0};
    assert_ok(cs_file_open(&file, path.text));
    cr_assert_eq(file.size, begin + writer.size);
    assert_ok(cs_zip_open(&zip, &file, begin, writer.size));
    cr_assert_eq(zip.count, 3);
    cr_assert_eq(zip.members[0].crc, 0xcbf43926); /* CRC-32's check value */
    cr_assert_eq(zip.members[1].size, large);
    assert_ok(cs_zip_locate(&found, &zip, &zip.members[1]));
    cr_assert_eq(found, hole);
    cr_assert_eq((hole - begin) % 64, 0);
    char last[4];
    assert_ok(cs_zip_locate(&found, &zip, &zip.members[2]));
    assert_ok(cs_file_read(&file, found, last, sizeof last));
    cr_assert_str_eq(last, "end");
    cs_file_close(&file);
}
