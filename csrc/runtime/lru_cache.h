// A bounded map that compares whole keys, and forgets what was used longest ago.
#pragma once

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

template <typename Value>
class LruCache {
 public:
  // A graph's or a plan's size is in proportion to its key's, so key words bound the memory.
  LruCache(size_t max_entries, size_t max_key_words)
      : max_entries_(max_entries), max_key_words_(max_key_words) {}

  // The pointer is valid until the next insert or clear.
  Value* find(const Key& key) {
    const auto found = index_.find(bytes_of(key));
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->second;
  }

  // The key must be absent.
  Value& insert(const Key& key, Value value) {
    while (!entries_.empty() &&
           (entries_.size() >= max_entries_ || key_words_ + key.size() > max_key_words_)) {
      key_words_ -= entries_.back().first.size();
      index_.erase(bytes_of(entries_.back().first));
      entries_.pop_back();
    }
    entries_.emplace_front(key, std::move(value));
    index_.emplace(bytes_of(entries_.front().first), entries_.begin());
    key_words_ += key.size();
    return entries_.front().second;
  }

  // Most recent first.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    for (const auto& entry : entries_) visit(entry.second);
  }

  size_t size() const { return entries_.size(); }

  void clear() {
    index_.clear();
    entries_.clear();
    key_words_ = 0;
  }

 private:
  using Entries = std::list<std::pair<Key, Value>>;

  size_t max_entries_;
  size_t max_key_words_;
  size_t key_words_ = 0;
  Entries entries_;  // most recent first
  std::unordered_map<std::string_view, typename Entries::iterator> index_;
};

}  // namespace kiln
