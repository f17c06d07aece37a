// Which tokens the quantizers read. The launcher defines MASKED, besides what the other headers ask for.
#pragma once
#include "format.cuh"

// One head's keys and values. Under a mask, `order` lists those that count first, and the others are never read.
struct Tokens {
    const int* order;
    int count;

    DEVICE Tokens(const int* orders, const Segment& segment, int batch)
        : order(orders + i64(batch) * segment.length), count(segment.count(batch)) {}

    // Past the end it repeats the last one, so there must be one.
    DEVICE int at(int index) const { return MASKED ? order[min(index, count - 1)] : min(index, count - 1); }
};
