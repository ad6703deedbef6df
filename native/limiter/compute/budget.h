/* The workload's budget of time on a card, which all its processes draw on.
 *
 * It is one number in the usage file: the time until which the card has been paid for. Using a
 * millisecond at a share of 25% moves it on by four, and launches wait while it is in the future.
 * A workload with no share pays at its part of what the owners leave.
 */
#pragma once

#include <stdint.h>

/* These need the card's timing lock. */

/* Charges the workload's own part of a time that events show. Negative time is a refund. */
void budget_charge(int card, int64_t elapsed);

/* What a workload with no share has queued costs more once an owner wakes, and less as it rests. */
void budget_reprice(int card, int64_t queued, float rest_before);

int64_t budget_paid_until(int card);

/* Before a launch on lent time, or under a larger share. Only the last moments stay owed. */
void budget_forgive(int card, int64_t now);
