#include "mailbox.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>

using namespace standin;

constexpr int POLL_MICROSECONDS = 1000;

std::string Mailbox::path(int sender, int receiver, long number) const {
  return prefix_ + "-" + std::to_string(sender) + "-" + std::to_string(receiver) + "-" + std::to_string(number);
}

void Mailbox::send(int receiver, const Message& message) {
  std::string target = path(rank_, receiver, sent_[receiver]++);
  std::string draft = target + ".draft";
  std::ofstream file(draft, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&message.ready_at), sizeof message.ready_at);
  file.write(message.bytes.data(), message.bytes.size());
  file.close();
  std::rename(draft.c_str(), target.c_str());
}

Message Mailbox::receive(int sender) {
  std::string source = path(sender, rank_, received_[sender]++);
  struct stat status;
  while (stat(source.c_str(), &status) != 0) {
    usleep(POLL_MICROSECONDS);
  }
  Message message;
  message.bytes.resize(status.st_size - sizeof message.ready_at);
  std::ifstream file(source, std::ios::binary);
  file.read(reinterpret_cast<char*>(&message.ready_at), sizeof message.ready_at);
  file.read(message.bytes.data(), message.bytes.size());
  std::remove(source.c_str());
  return message;
}
