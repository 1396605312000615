#include "threads.h"

// Lists the rows that hold anything but zeros, and then the others, from the end of `order` back.
// Most rows are settled by their first numbers.
KERNEL sort_rows(long rows, long columns, const float* data, long row_step, long* order,
                 long* live) {
  long front = 0, back = rows;
  for (long row = 0; row < rows; ++row, data += row_step) {
    __builtin_prefetch(data + 16 * row_step);
    bool found = false;
    for (long at = 0, width = kLanes; at < columns && !found; width = 16 * kLanes) {
      Vec sizes{};
      for (const long end = least(at + width, columns); at < end; at += kLanes) {
        sizes += abs(load(data + at, columns - at));
      }
      found = sum(sizes) != 0;
    }
    order[found ? front++ : --back] = row;
  }
  *live = front;
}
