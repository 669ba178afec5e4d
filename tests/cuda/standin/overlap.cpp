#include "tests/cuda/standin/overlap.h"

#include "tests/cuda/standin/internal.h"

#include <algorithm>
#include <vector>

namespace standin::overlap {
namespace {

using words = std::vector<uint32_t>;

struct hidden_word {
    uint32_t *place, value;
};

std::map<uint32_t *, words> before_kernel;
std::map<uint32_t *, std::vector<size_t>> unsettled; /* the written words of each allocation */
std::vector<hidden_word> hidden;
bool is_first_block;

} // namespace

void start_kernel(const std::map<const void *, size_t> &memory) {
    for (const auto &[start, bytes] : memory) {
        auto first = static_cast<uint32_t *>(const_cast<void *>(start));
        before_kernel[first] = words(first, first + bytes / sizeof *first);
    }
    is_first_block = true;
}

void end_kernel() {
    for (const auto &[first, old] : before_kernel) {
        std::vector<size_t> &written = unsettled[first];
        for (size_t i = 0; i < old.size(); i++)
            if (first[i] != old[i]) written.push_back(i);
        std::ranges::sort(written);
        written.erase(std::ranges::unique(written).begin(), written.end());
    }
    before_kernel.clear();
}

void hide_writes() {
    for (const auto &[first, old] : before_kernel)
        for (size_t i : unsettled[first])
            hidden.push_back({first + i, std::exchange(first[i], UINT32_MAX)});
}

/* Only the first block's writes are easy to tell from the others'. */
void show_writes() {
    bool wrote = false;
    for (hidden_word word : std::exchange(hidden, {}))
        wrote |= std::exchange(*word.place, word.value) != UINT32_MAX;
    if (std::exchange(is_first_block, false))
        for (const auto &[first, old] : before_kernel)
            wrote |= !std::equal(old.begin(), old.end(), first);
    if (wrote) fault("a kernel wrote to device memory before it had waited for the one before it");
}

void settle() {
    unsettled.clear();
}

} // namespace standin::overlap
