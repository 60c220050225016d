// Each process appends lines of "kind detail" to a file of its own in the folder STANDIN_LOG.
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "standin.h"

void standin::log(const std::string& kind, const std::string& detail) {
  std::string folder = text_setting("STANDIN_LOG");
  if (folder.empty()) {
    return;
  }
  // Opened for each line, so that a fork, a new folder or a kill loses nothing.
  std::string path = folder + "/" + std::to_string(getpid()) + ".log";
  int file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  std::string line = kind + " " + detail + "\n";
  if (write(file, line.data(), line.size()) < 0) {
    std::perror(path.c_str());
  }
  close(file);
}

void standin::log_fault(const std::string& detail) {
  log("FAULT", detail);
}

extern "C" void standin_mark(const char* text) {
  standin::log("mark", text);
}
