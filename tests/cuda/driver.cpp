// The calls of NVIDIA's driver that Siskin makes, for one emulated Turing card. Each call does its
// work before it returns, so streams and events have nothing to wait for.

#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "threads.h"

using emulator::Kernel;

namespace {

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_PTX = 218,
    NOT_FOUND = 500
};

constexpr size_t MEMORY_BYTES = 8ul << 30;
// Unmapped addresses on each side of an allocation. A multiple of any page.
constexpr size_t GUARD = 64 << 20;

std::mutex card;
// Sizes by address.
std::map<char*, size_t> allocations;
size_t allocated_bytes;

// An allocation ends at its guard, as nearly as the alignment of a `uint4` allows.
size_t padded(size_t bytes) { return (bytes + 15) / 16 * 16; }
size_t mapped(size_t bytes) { return (bytes + 0xffff) / 0x10000 * 0x10000; }

Status copy(void* target, const void* source, size_t bytes, char* on_card) {
    std::lock_guard lock(card);
    auto after = allocations.upper_bound(on_card);
    if (after == allocations.begin()) return INVALID_VALUE;
    const auto [start, size] = *std::prev(after);
    if (on_card + bytes > start + size) return INVALID_VALUE;
    memcpy(target, source, bytes);
    return SUCCESS;
}

// The start of `CUDA_KERNEL_NODE_PARAMS`.
struct LaunchParameters {
    const Kernel* kernel;
    uint3 grid, block;
    unsigned dynamic_shared_bytes;
    void** arguments;

    bool within_limits() const {
        auto within = [](uint3 size, uint3 most) {
            return size.x && size.y && size.z && size.x <= most.x && size.y <= most.y &&
                   size.z <= most.z;
        };
        return within(grid, {INT32_MAX, 65535, 65535}) && within(block, {1024, 1024, 64}) &&
               block.x * block.y * block.z <= kernel->max_threads && dynamic_shared_bytes == 0;
    }
};

struct Launch {
    const Kernel* kernel;
    uint3 grid, block;
    // The heap aligns it to 16 bytes.
    std::vector<char> argument;

    explicit Launch(const LaunchParameters& from)
        : kernel(from.kernel),
          grid(from.grid),
          block(from.block),
          argument(kernel->argument_bytes) {
        memcpy(argument.data(), from.arguments[0], argument.size());
    }

    void run() const {
        std::lock_guard lock(card);
        emulator::run_grid(*kernel, grid, block, argument.data());
    }
};

// A chain of launches. A node's handle is its number, from 1.
using Graph = std::vector<Launch>;

template <class T, class Value>
Status answer(T* place, Value value) {
    *place = value;
    return SUCCESS;
}

}  // namespace

extern "C" {

Status cuGetErrorString(Status status, const char** words) {
    switch (status) {
        case SUCCESS:
            return answer(words, "no error");
        case INVALID_VALUE:
            return answer(words, "invalid argument");
        case OUT_OF_MEMORY:
            return answer(words, "out of memory");
        case INVALID_PTX:
            return answer(words, "the program's PTX is not the checkout's: build it again");
        case NOT_FOUND:
            return answer(words, "named symbol not found");
    }
    return INVALID_VALUE;
}

Status cuInit(unsigned) { return SUCCESS; }
Status cuDriverGetVersion(int* version) { return answer(version, 12020); }
Status cuDeviceGetCount(int* count) { return answer(count, 1); }
Status cuDeviceGet(int* device, int index) {
    return index == 0 ? answer(device, 0) : INVALID_VALUE;
}
Status cuDeviceTotalMem_v2(size_t* bytes, int) { return answer(bytes, MEMORY_BYTES); }

Status cuDeviceGetName(char* name, int bytes, int) {
    snprintf(name, bytes, "Emulated card");
    return SUCCESS;
}

Status cuDeviceGetAttribute(int* value, int attribute, int) {
    enum { MULTIPROCESSORS = 16, INTEGRATED = 18, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
    switch (attribute) {
        case MULTIPROCESSORS:
            return answer(value, 3);
        case INTEGRATED:
            return answer(value, 0);
        case CAPABILITY_MAJOR:
            return answer(value, 7);
        case CAPABILITY_MINOR:
            return answer(value, 5);
    }
    return INVALID_VALUE;
}

Status cuDevicePrimaryCtxRetain(void** context, int) { return answer(context, &card); }
Status cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
Status cuCtxSetCurrent(void*) { return SUCCESS; }

Status cuStreamCreate(void** stream, unsigned) { return answer(stream, &card); }
Status cuStreamWaitEvent(void*, void*, unsigned) { return SUCCESS; }
Status cuStreamSynchronize(void*) { return SUCCESS; }
Status cuStreamDestroy_v2(void*) { return SUCCESS; }

Status cuEventCreate(void** event, unsigned) { return answer(event, &card); }
Status cuEventRecord(void*, void*) { return SUCCESS; }
Status cuEventQuery(void*) { return SUCCESS; }
Status cuEventSynchronize(void*) { return SUCCESS; }
Status cuEventDestroy_v2(void*) { return SUCCESS; }

Status cuMemGetInfo_v2(size_t* free, size_t* total) {
    std::lock_guard lock(card);
    *total = MEMORY_BYTES;
    return answer(free, MEMORY_BYTES - allocated_bytes);
}

Status cuMemAlloc_v2(char** address, size_t bytes) {
    std::lock_guard lock(card);
    if (bytes == 0) return INVALID_VALUE;
    if (bytes > MEMORY_BYTES - allocated_bytes) return OUT_OF_MEMORY;
    const size_t size = mapped(bytes);
    void* pages = mmap(nullptr, size + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return OUT_OF_MEMORY;
    char* usable = static_cast<char*>(pages) + GUARD;
    if (mprotect(usable, size, PROT_READ | PROT_WRITE)) {
        munmap(pages, size + 2 * GUARD);
        return OUT_OF_MEMORY;
    }
    emulator::poison(usable, size);
    *address = usable + size - padded(bytes);
    allocations[*address] = bytes, allocated_bytes += bytes;
    return SUCCESS;
}

Status cuMemFree_v2(char* address) {
    std::lock_guard lock(card);
    const auto allocation = allocations.extract(address);
    if (!allocation) return INVALID_VALUE;
    const size_t bytes = allocation.mapped();
    munmap(address + padded(bytes) - mapped(bytes) - GUARD, mapped(bytes) + 2 * GUARD);
    allocated_bytes -= bytes;
    return SUCCESS;
}

Status cuMemAllocHost_v2(void** address, size_t bytes) { return answer(address, new char[bytes]); }

Status cuMemFreeHost(char* address) {
    delete[] address;
    return SUCCESS;
}

// Kernels can reach all of the host's memory as it is.
Status cuMemHostRegister_v2(void*, size_t, unsigned) { return SUCCESS; }
Status cuMemHostUnregister(void*) { return SUCCESS; }

Status cuMemcpyHtoDAsync_v2(char* target, const void* source, size_t bytes, void*) {
    return copy(target, source, bytes, target);
}

Status cuMemcpyDtoHAsync_v2(void* target, char* source, size_t bytes, void*) {
    return copy(target, source, bytes, source);
}

Status cuMemsetD8Async(char* target, unsigned char value, size_t bytes, void*) {
    return copy(target, std::vector<char>(bytes, value).data(), bytes, target);
}

// Each module's library lies beside this one, with a copy of the PTX that it stands for.
Status cuModuleLoadData(void** module, const char* ptx) {
    namespace fs = std::filesystem;
    Dl_info own;
    dladdr(&card, &own);
    for (fs::path path : fs::directory_iterator(fs::path(own.dli_fname).parent_path())) {
        if (path.extension() != ".ptx" || fs::file_size(path) != strlen(ptx)) continue;
        std::ifstream file(path);
        if (std::string(std::istreambuf_iterator<char>(file), {}) != ptx) continue;
        *module = dlopen(path.replace_extension(".so").c_str(), RTLD_NOW | RTLD_NODELETE);
        if (*module) return SUCCESS;
        fprintf(stderr, "CUDA emulator: %s\n", dlerror());
    }
    return INVALID_PTX;
}

Status cuModuleGetFunction(const Kernel** kernel, void* module, const char* name) {
    *kernel = static_cast<const Kernel*>(dlsym(module, ("kernel_" + std::string(name)).c_str()));
    return *kernel ? SUCCESS : NOT_FOUND;
}

Status cuModuleUnload(void* module) { return dlclose(module) ? INVALID_VALUE : SUCCESS; }

Status cuLaunchKernel(const Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned x, unsigned y, unsigned z, unsigned shared_bytes, void*,
                      void** arguments, void**) {
    const LaunchParameters launch{
        kernel, {grid_x, grid_y, grid_z}, {x, y, z}, shared_bytes, arguments};
    if (!launch.within_limits()) return INVALID_VALUE;
    Launch(launch).run();
    return SUCCESS;
}

Status cuGraphCreate(Graph** graph, unsigned) { return answer(graph, new Graph); }

Status cuGraphAddKernelNode_v2(size_t* node, Graph* graph, const size_t* after, size_t count,
                               const LaunchParameters* launch) {
    const bool chained = graph->empty() ? count == 0 : count == 1 && *after == graph->size();
    if (!chained || !launch->within_limits()) return INVALID_VALUE;
    graph->emplace_back(*launch);
    return answer(node, graph->size());
}

Status cuGraphInstantiateWithFlags(Graph** instance, const Graph* graph, unsigned long long) {
    return answer(instance, new Graph(*graph));
}

Status cuGraphLaunch(const Graph* instance, void*) {
    for (const Launch& launch : *instance) launch.run();
    return SUCCESS;
}

Status cuGraphDestroy(Graph* graph) {
    delete graph;
    return SUCCESS;
}

Status cuGraphExecDestroy(Graph* instance) { return cuGraphDestroy(instance); }

}  // extern "C"
