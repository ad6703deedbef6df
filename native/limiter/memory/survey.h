/* Correcting the whole workload's counts by what the driver shows.
 *
 * Any process corrects any other, so one that grew and then went quiet needs no thread of ours.
 * A slot is corrected only if it had no call under way while the driver was asked. */
#pragma once

void survey(int card);
