#include "support/made_once.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <latch>
#include <thread>

namespace kiln {
namespace {

int first_of(const std::function<int()>& make) {
  return made_once([&] { return make(); });
}

TEST(MadeOnce, NobodyWaitsForAThreadThatIsStillMaking) {
  std::latch has_started(1);
  std::latch may_finish(1);
  int slow_result = 0;
  std::thread slow([&] {
    slow_result = first_of([&] {
      has_started.count_down();
      may_finish.wait();
      return 1;
    });
  });
  has_started.wait();

  const pid_t child = fork();
  if (child == 0) _exit(first_of([] { return 2; }));
  int status = 0;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(WEXITSTATUS(status), 2);

  EXPECT_EQ(first_of([] { return 3; }), 3);
  may_finish.count_down();
  slow.join();
  EXPECT_EQ(slow_result, 3);
  EXPECT_EQ(first_of([] { return 4; }), 3);
}

}  // namespace
}  // namespace kiln
