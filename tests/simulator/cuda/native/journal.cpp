// A record of what a test cannot see from outside, such as which process opened a context.
#include <unistd.h>

#include <fstream>

#include "card.h"

void simcard_note(const char* event, const char* detail) {
  if (const char* path = getenv("SIMCARD_JOURNAL")) {
    std::string line = std::to_string(getpid()) + '\t' + event + '\t' + detail + '\n';
    std::ofstream(path, std::ios::app) << line;
  }
}
