/* Memory that the driver keeps after it is freed: stream-ordered pools, and each card's store for
 * graphs. What counts is what the pool has reserved, and the driver tells us that. */
#pragma once

#include "hooks/driver.h"
#include "memory/account.h"

/* Says where a pool's memory is. `device` is HOST for a pool that takes none on a card. */
#define HOST (-1)
void pools_note(CUmemoryPool pool, CUdevice device, enum memory kind);

/* `device` is where a pool that we have not heard of is taken to be. */
CUresult pools_allocate(CUmemoryPool pool, CUdevice device, CUdeviceptr *pointer, uint64_t bytes,
                        CUstream stream);
CUresult pools_destroy(CUmemoryPool pool);

/* Gives a graph its memory on one device. `backed` remembers that, until the store shrinks. */
CUresult pools_back_graph(CUgraphExec exec, CUdevice device, uint64_t bytes, CUstream stream,
                          uint64_t *backed);

/* Pools shrink by themselves when the program waits for the card. */
void pools_recount(void);

/* account_reserve, which first empties our idle pools if it must, as the driver does when full. */
bool reserve_or_trim(const struct reservation *reservation);
