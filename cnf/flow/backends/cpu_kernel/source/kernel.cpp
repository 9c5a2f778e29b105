// The entry points, which share out tiles between threads. They return false if memory runs out.
// Build with REAL (a floating type), DIRECTIONS (a count) and CURVATURE (a kind of frame) defined.
#include <list>
#include <new>

#include "stepper.hpp"

namespace {

// Gradients are handed in after this many tiles a thread, which keeps their rounding error small.
constexpr long ROUND = 64;

struct Team {
    const long tiles, size;
    std::list<Stepper> owned;
    std::vector<Stepper*> steppers;

    Team(const Task& task, bool backward)
        : tiles((task.batch + TILE - 1) / TILE), size(task.threads < tiles ? task.threads : tiles) {
        for (long i = 0; i < size; ++i) steppers.push_back(&owned.emplace_back(task, backward));
    }
};

}  // namespace

extern "C" __attribute__((visibility("default"))) bool forward(const Task* task, const Forward* job) try {
    const Team team(*task, false);
    long taken = 0;
#pragma omp parallel for num_threads(team.size) schedule(static, 1)
    for (long member = 0; member < team.size; ++member)
        for (long tile; (tile = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED)) < team.tiles;)
            if (!task->cancelled) team.steppers[member]->run(Tile(*task, tile), *job);
    return true;
} catch (const std::bad_alloc&) {
    return false;
}

// Tiles are dealt out in a fixed order, so that the sums come out the same in every run.
extern "C" __attribute__((visibility("default"))) bool backward(const Task* task, const Backward* job) try {
    const Team team(*task, true);
    for (long first = 0; first < team.tiles && !task->cancelled; first += ROUND * team.size) {
#pragma omp parallel for num_threads(team.size) schedule(static, 1)
        for (long member = 0; member < team.size; ++member)
            for (long i = 0, tile = first + member; i < ROUND && tile < team.tiles; ++i, tile += team.size)
                team.steppers[member]->run(Tile(*task, tile), *job);
        for (Stepper* stepper : team.steppers) stepper->field.hand_in();
    }
    return true;
} catch (const std::bad_alloc&) {
    return false;
}
