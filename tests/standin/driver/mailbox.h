// Messages between the ranks of one communicator, as files in the folder STANDIN_MAIL.
#pragma once

#include <map>
#include <string>

namespace standin {

struct Message {
  // When the sender's stream reaches the collective.
  double ready_at;
  std::string bytes;
};

// Messages from one rank to another arrive in the order in which they were sent.
class Mailbox {
 public:
  Mailbox(const std::string& prefix, int rank) : prefix_(prefix), rank_(rank) {}
  void send(int receiver, const Message& message);
  // Blocks until the message is there.
  Message receive(int sender);

 private:
  std::string path(int sender, int receiver, long number) const;

  std::string prefix_;
  int rank_;
  std::map<int, long> sent_;
  std::map<int, long> received_;
};

}  // namespace standin
