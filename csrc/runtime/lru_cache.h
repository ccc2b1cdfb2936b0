// A bounded map that compares whole keys and evicts the least recently used.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <list>
#include <span>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "graph/graph.h"

namespace kiln {

inline std::string_view bytes_of(const Key& key) {
  return {reinterpret_cast<const char*>(key.data()), std::span(key).size_bytes()};
}

// A borrowed key with its hash. Keep one to hash a long key only once for several calls.
struct HashedKey {
  HashedKey(const Key& key) : words(key), hash(hash_of(key)) {}

  bool operator==(const HashedKey& other) const {
    return hash == other.hash && std::ranges::equal(words, other.words);
  }

  std::span<const int64_t> words;
  uint64_t hash;

 private:
  static uint64_t mix(uint64_t state, uint64_t word) {
    return std::rotl((state ^ word) * 0x9E3779B97F4A7C15U, 29);
  }

  // In four chains, so that the multiplications overlap.
  static uint64_t hash_of(const Key& key) {
    std::array<uint64_t, 4> chains{1, 2, 3, 4};
    size_t at = 0;
    for (; at + chains.size() <= key.size(); at += chains.size()) {
      chains = {mix(chains[0], key[at]), mix(chains[1], key[at + 1]), mix(chains[2], key[at + 2]),
                mix(chains[3], key[at + 3])};
    }
    uint64_t hash = key.size();
    for (; at < key.size(); ++at) hash = mix(hash, key[at]);
    for (const uint64_t chain : chains) hash = mix(hash, chain);
    return hash;
  }
};

template <typename Value>
class LruCache {
 public:
  // A graph's or a plan's size is in proportion to its key's, so key words bound the memory.
  LruCache(size_t max_entries, size_t max_key_words)
      : max_entries_(max_entries), max_key_words_(max_key_words) {}

  // The pointer is valid until the next insert or clear.
  Value* find(const HashedKey& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->value;
  }

  // The key must be absent. A value that is large for its key counts as `extra_words` more.
  Value& insert(const HashedKey& key, Value value, size_t extra_words = 0) {
    const size_t weight = key.words.size() + extra_words;
    while (!entries_.empty() &&
           (entries_.size() >= max_entries_ || key_words_ + weight > max_key_words_)) {
      key_words_ -= entries_.back().weight;
      index_.erase(entries_.back().key);
      entries_.pop_back();
    }
    entries_.push_front({Key(key.words.begin(), key.words.end()), key, weight, std::move(value)});
    Entry& entry = entries_.front();
    entry.key.words = entry.words;
    index_.emplace(entry.key, entries_.begin());
    key_words_ += weight;
    return entry.value;
  }

  // Most recent first.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    for (const Entry& entry : entries_) visit(entry.value);
  }

  size_t size() const { return entries_.size(); }

  void clear() {
    index_.clear();
    entries_.clear();
    key_words_ = 0;
  }

 private:
  struct Entry {
    Key words;
    HashedKey key;
    size_t weight;
    Value value;
  };
  struct Hash {
    size_t operator()(const HashedKey& key) const noexcept { return key.hash; }
  };
  using Entries = std::list<Entry>;

  size_t max_entries_;
  size_t max_key_words_;
  size_t key_words_ = 0;
  Entries entries_;  // most recent first
  std::unordered_map<HashedKey, typename Entries::iterator, Hash> index_;
};

}  // namespace kiln
