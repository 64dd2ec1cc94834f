#ifndef FARSTEP_COMMON_BASE_DESCRIPTOR_H_
#define FARSTEP_COMMON_BASE_DESCRIPTOR_H_

#include <unistd.h>

#include <utility>

namespace farstep {

// Owns a file descriptor, or none if it is negative.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

}  // namespace farstep

#endif  // FARSTEP_COMMON_BASE_DESCRIPTOR_H_
