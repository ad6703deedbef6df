/* This process's account: how much it holds on each card, and whether the workload may take more.
 *
 * Memory is reserved before the driver is asked, and settled after. A change whose size we cannot
 * know raises a doubt, and the workload's next allocation, in any process, measures first. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "files/limits_file.h"
#include "process/process.h"

/* The driver hands out memory in pages of this size, and packs small allocations into them. */
#define DRIVER_PAGE (2ull << 20)

/* No card is near this size, and sums of such numbers cannot overflow. */
#define LARGEST (1ull << 50)

enum memory { DEVICE_MEMORY, MANAGED_MEMORY };

struct reservation {
    int card;
    enum memory kind;
    uint64_t bytes;
};

/* False if the limits cannot be enforced. Nothing else here may be called then. */
bool account_open(void);

/* Starts a call to the driver, unless it returns false. account_settle must end it. */
bool account_reserve(const struct reservation *reservation);
bool account_extend(struct reservation *reservation, uint64_t more_bytes);

/* Ends a call. `kept` takes the reservation's place, and is negative if memory was given back. */
void account_settle(const struct reservation *reservation, int64_t kept);

/* The same for a pool, whose size also changes between our calls. `reserved` says whether a call
 * is under way, and `last` is how the account stood when the pool was last counted. */
struct checkpoint {
    uint64_t checks, doubts;
    int64_t correction;
};
void account_settle_pool(const struct reservation *reservation, bool reserved, int64_t change,
                         struct checkpoint *last);

/* For those who keep tables of what is counted: they share the account's lock, and with it held
 * use these three. A release is a call with an empty reservation. */
void account_lock(void);
void account_unlock(void);
void account_begin_locked(int card);
void account_count_locked(int card, enum memory kind, int64_t change);
void account_settle_locked(const struct reservation *reservation, int64_t kept);

void account_doubt(int card);
void account_doubt_all(void);

/* Counts a call that fails for the limit. */
void account_refuse(int card);

/* Measures, and says whether the workload is within its limit. If not, that counts as a refusal. */
bool account_check(int card);

/* This process's device memory, or 0 unless it has been measured since the last doubt. */
uint64_t account_measured(int card);

/* What the whole workload holds, freshly measured. */
uint64_t account_used(int card);
