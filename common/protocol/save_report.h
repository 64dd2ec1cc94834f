// Only the leader knows whether a checkpoint has become whole. It tells every server with a Post on
// one of these topics, whose note is the snapshot's number in decimal.

#ifndef FARSTEP_COMMON_PROTOCOL_SAVE_REPORT_H_
#define FARSTEP_COMMON_PROTOCOL_SAVE_REPORT_H_

namespace farstep {

inline constexpr const char* kSavedTopic = "saved";
inline constexpr const char* kNotSavedTopic = "not saved";

}  // namespace farstep

#endif  // FARSTEP_COMMON_PROTOCOL_SAVE_REPORT_H_
