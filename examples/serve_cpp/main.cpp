// Serves a model over HTTP, with batching and metrics. No Python is involved.
#include <jitney/jitney.h>

#include <csignal>
#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: serve MODEL PORT\n";
    return 2;
  }
  // Blocked before any thread starts, so that only sigwait() below receives them.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  try {
    const std::filesystem::path path = argv[1];
    jitney::ServerOptions options;
    options.port = std::stoi(argv[2]);
    options.request_log = jitney::RequestLog::failures;
    jitney::Server server({{path.stem(), jitney::Model::load(path)}}, options);
    std::cout << "Serving on " << server.url() << '\n' << std::flush;
    int received = 0;
    sigwait(&signals, &received);
    server.stop();  // Answers what it has accepted.
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
