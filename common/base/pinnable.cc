#include "common/base/pinnable.h"

#include <algorithm>
#include <map>
#include <utility>

#include "common/base/status.h"

namespace farstep {
namespace {

struct Offers {
  Mutex mutex;
  // By the address after their last byte.
  std::map<const std::byte*, std::shared_ptr<Pinnable::Section>> sections ABSL_GUARDED_BY(mutex);
};

Offers& AllOffers() {
  static auto* const kOffers = new Offers;
  return *kOffers;
}

const std::byte* EndOf(const Pinnable::Section& section) {
  return section.memory().data() + section.memory().size();
}

}  // namespace

bool Pinnable::Section::pinned() const {
  const MutexLock lock(mutex_);
  return pin_ != nullptr;
}

absl::Status Pinnable::Section::Hold(const Pin& pin) {
  const MutexLock lock(mutex_);
  if (holders_ == 0) {
    FARSTEP_ASSIGN_OR_RETURN(pin_, pin(memory_));
  }
  ++holders_;
  return absl::OkStatus();
}

void Pinnable::Section::Drop() {
  const MutexLock lock(mutex_);
  if (--holders_ == 0) pin_.reset();
}

Pinnable::Pinnable(std::span<std::byte> memory) {
  Offers& offers = AllOffers();
  const MutexLock lock(offers.mutex);
  while (!memory.empty()) {
    const size_t bytes = std::min<size_t>(memory.size(), kSectionBytes);
    sections_.push_back(std::make_shared<Section>(memory.first(bytes)));
    offers.sections.emplace(EndOf(*sections_.back()), sections_.back());
    memory = memory.subspan(bytes);
  }
}

Pinnable::~Pinnable() {
  Offers& offers = AllOffers();
  for (const std::shared_ptr<Section>& section : sections_) {
    {
      const MutexLock lock(offers.mutex);
      offers.sections.erase(EndOf(*section));
    }
    const MutexLock lock(section->mutex_);
    section->pin_.reset();
  }
}

std::shared_ptr<Pinnable::Section> Pinnable::Find(const std::byte* address) {
  Offers& offers = AllOffers();
  const MutexLock lock(offers.mutex);
  const auto found = offers.sections.upper_bound(address);
  if (found == offers.sections.end() || address < found->second->memory().data()) return nullptr;
  return found->second;
}

void DeferredUnpins::KeepIfPinned(const std::byte* buffer, std::shared_ptr<void> owner) {
  constexpr size_t kMostKept = 64;  // More than one failure can leave.
  const std::shared_ptr<Pinnable::Section> section = Pinnable::Find(buffer);
  if (section == nullptr || !section->pinned()) return;
  const MutexLock lock(mutex_);
  owners_.push_back(std::move(owner));
  if (owners_.size() > kMostKept) owners_.pop_front();
}

}  // namespace farstep
