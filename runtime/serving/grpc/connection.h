// One client's HTTP/2 connection, whose streams are gRPC calls.
#pragma once

#include "runtime/serving/grpc/call.h"

namespace jitney::grpc {

// Starts a connection, which then keeps itself alive. Closes one that is over the limit, and
// returns false.
bool open_connection(http::ServerContext& context, Shared& shared,
                     boost::asio::ip::tcp::socket socket);

}  // namespace jitney::grpc
