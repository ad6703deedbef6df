/* The workload's budget of time on a card, which all its processes draw on.
 *
 * It is one number in the usage file: the time until which the card has been paid for. Using a
 * millisecond at a share of 25% moves it on by four, and launches wait while it is in the future.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Charges the workload's own part of a time that events show. Negative time is a refund. */
void budget_charge(int card, int64_t elapsed);

int64_t budget_paid_until(int card);

/* While the card is otherwise idle the share is 100%, and debts beyond `busy_until` are dropped. */
void budget_set_idle(int card, bool idle, int64_t busy_until);
