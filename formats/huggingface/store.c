#include "huggingface/huggingface.h"

#include <stdlib.h>

cs_status cs_whole_list(cs_ref tensor, const cs_piece_query *query) {
    const cs_whole_store *whole = (const cs_whole_store *)tensor.store;
    size_t row = whole->by_origin ? cs_ref_tensor(tensor)->origin : tensor.index;
    cs_piece piece = cs_piece_whole(tensor);
    piece.file = &tensor.store->files[whole->locations[row][tensor.role].file];
    piece.offset = whole->locations[row][tensor.role].offset;
    return query->visit(query->user, &piece);
}

void cs_whole_store_free(cs_store *store) {
    free(((cs_whole_store *)store)->locations);
    free(store);
}
