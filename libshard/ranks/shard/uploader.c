#include "ranks/shard/uploader.h"

#include "base/memory.h"

cs_status cs_uploader_begin(cs_uploader *uploader, cs_device *device, cs_ring ring,
                            size_t tile_size) {
    *uploader = (cs_uploader){.device = device, .ring = ring};
    const cs_kernels *kernels = device->kernels;
    void *memory;
    CS_TRY(kernels->alloc_pinned(device, &memory, (size_t)ring.slots * tile_size));
    uploader->ring.memory = memory;
    for (size_t i = 0; i < CS_LENGTH(uploader->uploaded); i++)
        CS_TRY(kernels->create_event(device, &uploader->uploaded[i]));
    CS_TRY(kernels->open_queue(device, &uploader->queue));
    return kernels->finish(device);
}

void cs_uploader_free(cs_uploader *uploader) {
    cs_device *device = uploader->device;
    if (!device)
        return;
    device->kernels->free_pinned(device, uploader->ring.memory);
    for (size_t i = 0; i < CS_LENGTH(uploader->uploaded); i++)
        device->kernels->destroy_event(device, uploader->uploaded[i]);
    if (uploader->queue)
        device->kernels->close(uploader->queue);
    *uploader = (cs_uploader){0};
}

cs_status cs_uploader_add(cs_uploader *uploader, void *to, const void *from, size_t size) {
    return uploader->queue->kernels->upload(uploader->queue, to, from, size);
}

/* The event of the tile that was ended `before` tiles before the newest. At the start there is no
 * such tile, and the event has not been recorded, so that it stands for no work. */
static cs_event *event_of(const cs_uploader *uploader, int before) {
    int64_t count = (int64_t)CS_LENGTH(uploader->uploaded);
    return uploader->uploaded[(uploader->tiles + count - before) % count];
}

cs_status cs_uploader_end_tile(cs_uploader *uploader) {
    cs_device *queue = uploader->queue;
    uploader->tiles++;
    CS_TRY(queue->kernels->record(queue, event_of(uploader, 0)));
    return queue->kernels->finish_event(queue, event_of(uploader, uploader->ring.held));
}

cs_status cs_uploader_follow(cs_uploader *uploader) {
    return uploader->device->kernels->wait_event(uploader->device, event_of(uploader, 0));
}
