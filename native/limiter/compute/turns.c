#include "compute/turns.h"

#define FADING_SECONDS 3
/* How long an explanation is expected to hold. */
#define LASTING_SECONDS 120
#define VOUCHED_SECONDS 60
/* Of the card's time, for rounding and for where a stretch begins. */
#define SLACK 0.02f
#define FILLED 0.85f
#define MOST_OWED_SECONDS 5
#define REPAYING_SECONDS 10
#define LEAST_PART 0.03f
/* Above 1, since copies and fills have no events, and so that noise evens out. */
#define MOST_PART 1.25f
/* A workload that waits for the card less than this is light, and pays no more than the next.
 * One that uses 15% beside a busy rival waits 30%. Much more could be a share of 30 in its gaps. */
#define LIGHT 0.33f
#define MOST_PART_IF_CROWDED 0.75f

enum { KERNELS_REPEAT, FIRST_RIVAL, FIRST_FIXED = FIRST_RIVAL + MOST_RIVALS };

static float within(float least, float value, float most) {
    return !(value > least) ? least : value > most ? most : value;
}

/* The last count of rivals stands for all that have been named. */
static float prior(int explanation) {
    static const float rivals[MOST_RIVALS] = {0.30f, 0.03f, 0.02f, 0.01f, 0.01f, 0.01f, 0.17f};
    return explanation == KERNELS_REPEAT ? 0.40f
           : explanation < FIRST_FIXED   ? rivals[explanation - FIRST_RIVAL]
                                         : 0.08f / FIXED_PARTS;
}

/* What each explanation says we had, as a part of the card's busy time:
 * - each kernel always takes what it took at best, and the rest was the neighbours' turns;
 * - so many rivals are as busy while we have work as while we have none, and all take equal turns;
 * - or just a fixed part of the time, for every other case. */
static void explain(const struct turns *turns, unsigned named, float trust,
                    float had[EXPLANATIONS]) {
    float busy = turns->busy / turns->seconds;
    float waiting = within(0, turns->elapsed / turns->seconds, busy);
    float contested = (busy - waiting + SLACK) / (1 - waiting + SLACK);
    /* Where the samples cannot check it, no explanation may blame more than the rivals could do. */
    float least = waiting * (1 - (contested > trust ? contested : trust));
    if (least < waiting / (float)(named + 1)) least = waiting / (float)(named + 1);
    /* Beside a rival that fills all our gaps, even a kernel's best time has its turns in it. */
    float filled = (busy - waiting) / (1 - waiting + SLACK);
    float best = turns->shortest / turns->seconds;
    if (filled > FILLED && best > waiting / 2) best = waiting / 2;
    for (int each = 0; each < EXPLANATIONS; each++) {
        float rivals = (float)(each - FIRST_RIVAL + 1), fixed = (float)(each - FIRST_FIXED + 1);
        if (rivals > (float)named || rivals == MOST_RIVALS) rivals = (float)named;
        float time = each == KERNELS_REPEAT ? best
                     : each < FIRST_FIXED   ? waiting * (1 - contested * rivals / (rivals + 1))
                                            : waiting * fixed / FIXED_PARTS;
        had[each] = within(least, time, waiting) / busy;
    }
}

static void believe(struct turns *turns, const float had[EXPLANATIONS], bool ours) {
    float sum = 0;
    for (int each = 0; each < EXPLANATIONS; each++)
        sum += turns->belief[each] *= within(SLACK, ours ? had[each] : 1 - had[each], 1);
    for (int each = 0; each < EXPLANATIONS; each++) turns->belief[each] /= sum;
}

static float expected(const struct turns *turns, const float values[EXPLANATIONS]) {
    float sum = 0;
    for (int each = 0; each < EXPLANATIONS; each++) sum += turns->belief[each] * values[each];
    return sum;
}

/* Any explanation may have given way to another, which then takes over what is owed so far. */
static void allow_for_change(struct turns *turns, float seconds) {
    float sum = 0, owed = expected(turns, turns->owed);
    for (int each = 0; each < EXPLANATIONS; each++) {
        float stays = within(0, turns->belief[each], 1);
        float begins = prior(each) * seconds / LASTING_SECONDS;
        turns->owed[each] = (stays * turns->owed[each] + begins * owed) / (stays + begins);
        sum += turns->belief[each] = stays + begins;
    }
    for (int each = 0; each < EXPLANATIONS; each++) turns->belief[each] /= sum;
}

/* What was charged on a wrong belief, while the samples were few, is made good as they come in. */
static float part_beside_others(struct turns *turns, float seconds, float elapsed,
                                const struct card_use *use) {
    /* Whom an idle instant names is not known, so only a card that is nearly full is evidence. */
    float trust = use->fullness * use->fullness * use->fullness * use->fullness, had[EXPLANATIONS];
    explain(turns, use->rivals, trust, had);
    allow_for_change(turns, seconds);
    float scale = turns->busy / turns->elapsed;
    float charged = expected(turns, had) * scale + turns->repaying;
    for (int each = 0; each < EXPLANATIONS; each++)
        turns->owed[each] = within(-MOST_OWED_SECONDS,
                                   turns->owed[each] + (had[each] * scale - charged) * elapsed,
                                   MOST_OWED_SECONDS);

    turns->ours = within(0, turns->ours, 1) + trust * (float)use->samples * use->ours;
    turns->others = within(0, turns->others, 1) + trust * (float)use->samples * use->others;
    for (; turns->ours >= 1; turns->ours--) believe(turns, had, true);
    for (; turns->others >= 1; turns->others--) believe(turns, had, false);

    float part = expected(turns, had) * scale, pace = turns->elapsed / turns->seconds;
    float due = expected(turns, turns->owed) / (REPAYING_SECONDS + seconds) / pace;
    turns->repaying = within(-part / 3, due, part / 2);
    return part + turns->repaying;
}

static float next_part(struct turns *turns, float seconds, float elapsed,
                       const struct card_use *use) {
    if (!(turns->elapsed > 0 && turns->busy > 0)) return 1;
    if (!use->rivals) return turns->busy / turns->elapsed;
    float part = part_beside_others(turns, seconds, elapsed, use);
    /* Samples that never name us may be giving our time to another process, as under MPS. */
    if (!(turns->vouched > 0)) part = 1;
    /* A light workload's even pace can fall in step with the samples, which then name it never or
     * far too often. But a rival that fills all its long gaps also takes turns while it works. */
    float busy = turns->busy / turns->seconds, waiting = turns->elapsed / turns->seconds;
    bool crowded = waiting < LIGHT && (busy - waiting) / (1 - waiting + SLACK) > FILLED;
    return crowded && part > MOST_PART_IF_CROWDED ? MOST_PART_IF_CROWDED : part;
}

float turns_weigh(struct turns *turns, float seconds, float elapsed, float shortest,
                  const struct card_use *use) {
    float kept = FADING_SECONDS / (FADING_SECONDS + seconds);
    turns->seconds = turns->seconds * kept + seconds;
    turns->elapsed = turns->elapsed * kept + elapsed;
    turns->shortest = turns->shortest * kept + shortest;
    turns->busy = turns->busy * kept + use->busy * seconds;
    turns->vouched = use->ours > 0 ? VOUCHED_SECONDS : turns->vouched - seconds;
    return within(LEAST_PART, next_part(turns, seconds, elapsed, use), MOST_PART);
}
