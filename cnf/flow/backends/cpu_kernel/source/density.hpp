// The ODE of the jets of z and, if it is carried, of the integral of div f.
//
// Like each system, it follows its namesake in cnf/flow/dynamics.py. `apply` gives a state's rate,
// and `pull_back` the state's cotangent from the rate's, adding to the field's gradients.
#pragma once

#include "field.hpp"

INLINE Jet* as_jets(vec* rows) { return reinterpret_cast<Jet*>(rows); }
INLINE const Jet* as_jets(const vec* rows) { return reinterpret_cast<const Jet*>(rows); }

class Density {
  public:
    Field field;

    explicit Density(const Task& task) : field(task), exact_(task.exact) {}

    void read_inputs(const Tile& tile) { field.conditioning.read_context(tile); }

    void apply(vec* rate, const vec* times, const vec* state) {
        field.activate(times, as_jets(state), false, {exact_});
        field.velocity(as_jets(rate), as_jets(state));
        if (exact_) field.divergence(as_jets(rate) + field.dim * VECTORS);
    }

    void pull_back(vec* d_state, const vec* d_rate, const vec* times, const vec* state) {
        field.activate(times, as_jets(state), true, {exact_});
        if (exact_) field.pull_back_divergence(as_jets(d_rate) + field.dim * VECTORS);
        field.pull_back(as_jets(d_state), as_jets(d_rate), as_jets(state), {exact_});
    }

  private:
    const bool exact_;
};
