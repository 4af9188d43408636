// Two RPCs with Thallium: "split" takes strings, vectors and a map, and "count" a handle.
#include <thallium.hpp>
#include <thallium/serialization/stl/map.hpp>
#include <thallium/serialization/stl/string.hpp>
#include <thallium/serialization/stl/vector.hpp>

#include "common.h"

namespace tl = thallium;
using Parts = std::map<std::string, std::vector<double>>;

int main(int argc, char **argv) {
    CHECK(argc == 4);
    tl::engine engine(argv[2], THALLIUM_SERVER_MODE);
    if (!strcmp(argv[1], "server")) {
        engine.define("split", [](const tl::request &request, std::vector<std::string> names, std::vector<double> values) {
            Parts parts;
            for (size_t i = 0; i < values.size(); i++) parts[names[i % names.size()]].push_back(values[i]);
            request.respond(parts);
        });
        engine.define("count", [&engine](const tl::request &request, tl::bulk &remote) {
            std::vector<char> bytes(remote.size());
            tl::bulk local = engine.expose({{bytes.data(), bytes.size()}}, tl::bulk_mode::write_only);
            remote.on(request.get_endpoint()) >> local;
            request.respond(static_cast<uint64_t>(std::count(bytes.begin(), bytes.end(), 'a')));
        });
        publish(argv[3], std::string(engine.self()).c_str());
        engine.wait_for_finalize();
    }
    tl::endpoint server = engine.lookup(argv[3]);
    std::vector<std::string> names = {"", "odd"};
    Parts parts = engine.define("split").on(server)(names, std::vector<double>(2001, 0.5));
    CHECK(parts == (Parts{{"", std::vector<double>(1001, 0.5)}, {"odd", std::vector<double>(1000, 0.5)}}));
    char *text = letters(23000);
    uint64_t count = engine.define("count").on(server)(engine.expose({{text, 23000}}, tl::bulk_mode::read_only));
    CHECK(count == 1000);
    _Exit(0);
}
