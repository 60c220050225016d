// The STANDIN_* variables. They are read at each use, because a worker gets its environment after the fork.
#include <cstdlib>

#include "standin.h"

std::string standin::text_setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

long standin::number_setting(const char* name, long usual) {
  std::string value = text_setting(name);
  return value.empty() ? usual : std::stol(value);
}

bool standin::fault_is(const char* name) {
  return text_setting("STANDIN_FAULT") == name;
}
