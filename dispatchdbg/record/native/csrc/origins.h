// From an autograd node to the forward event that made it, by sequence number. As callsite/origins.py does.
#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <deque>

#include "log.h"

namespace dispatchdbg {

struct Site {
  Entry entry;
  bool has_stack;
  bool is_direct;  // Python asked for unwritten memory by name here
};

struct Origin {
  Word number, event;
  std::shared_ptr<Site> site;
  Word task;  // the backward pass during which the node was made, or -1
};

// Each thread counts alone. Each method needs the lock.
class Origins {
 public:
  Origins() { track().seen = at::sequence_number::peek(); }

  // Autograd makes the node of an op, or of a compiled or custom function, just before the call.
  void begun(Word event, const std::shared_ptr<Site>& site) {
    if (Word upcoming = at::sequence_number::peek(); upcoming != track().seen) add(upcoming - 1, event, site);
  }

  void add(Word number, Word event, const std::shared_ptr<Site>& site) {
    Track& own = track();
    own.seen = at::sequence_number::peek();
    own.origins.push_back({number, event, site, torch::autograd::get_current_graph_task_id()});
    if (own.origins.size() > MOST_ORIGINS) own.origins.pop_front();
  }

  // The event with the node's number or, for nodes that autograd adds after an op, the nearest below it. Threads
  // repeat each other's numbers. A running node says which one made it, and for another node this thread goes first.
  std::optional<Origin> find(uint64_t number, Word task) const {
    auto running = torch::autograd::get_current_node();
    bool is_running = running && running->sequence_nr() == number;
    uint64_t thread = is_running ? running->thread_id() : at::RecordFunction::currentThreadId();
    std::optional<Origin> best;
    if (number > INT64_MAX) return best;  // AccumulateGrad
    for (const auto& track : tracks_) {
      const auto& all = track->origins;
      if (all.empty() || (is_running && track->thread != thread)) continue;
      // Numbers rise by at least one, so the answer lies no further back than this.
      auto from = all.end() - std::clamp<Word>(all.back().number - Word(number), 0, all.size());
      auto after = std::ranges::upper_bound(from, all.end(), Word(number), {}, &Origin::number);
      if (after == all.begin()) continue;
      const Origin& origin = after[-1];
      if (origin.task == task) continue;  // a node does not run in the backward pass that made it
      if (!best || origin.number + (track->thread == thread) > best->number) best = origin;
    }
    return best;
  }

 private:
  struct Track {
    uint64_t thread = at::RecordFunction::currentThreadId();
    Word seen = 0;
    std::deque<Origin> origins;
  };

  // A track that only `tracks_` holds is that of a thread that has ended.
  Track& track() {
    thread_local std::pair<Word, std::shared_ptr<Track>> own{-1, nullptr};
    if (own.first != serial_) {
      auto has_ended = [](const auto& track) { return track.use_count() == 1; };
      if (std::ranges::count_if(tracks_, has_ended) > Word(MOST_ENDED_THREADS))
        tracks_.erase(std::ranges::find_if(tracks_, has_ended));
      own = {serial_, tracks_.emplace_back(std::make_shared<Track>())};
    }
    return *own.second;
  }

  Word serial_ = serial_numbers.take();
  std::vector<std::shared_ptr<Track>> tracks_;
};

}  // namespace dispatchdbg
