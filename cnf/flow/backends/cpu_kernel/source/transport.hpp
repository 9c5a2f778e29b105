// The ODEs of z, log p, the score s and perhaps the Hessian, with phi(z) = s . f(z) + div f(z).
#pragma once

#include "density.hpp"

// What both transports hold: the field, and its jets at the state's z with their cotangents.
class Transport {
  public:
    Field field;

    explicit Transport(const Task& task)
        : field(task), size_(field.dim * VECTORS), log_prob_(size_), score_(size_ + VECTORS),
          z_(size_), velocity_(size_), d_z_(size_), d_velocity_(size_) {}

    void read_inputs(const Tile& tile) { field.conditioning.read_context(tile); }

  protected:
    void activate(const vec* times, const vec* state, bool keep = true) {
        for (long i = 0; i < size_; ++i) z_[i][0] = state[i];
        field.activate(times, z_.data(), keep);
        field.velocity(velocity_.data(), z_.data());
    }

    void pull_back_field(Jet* divergence = nullptr) {
        field.pull_back_divergence(d_divergence_, divergence);
        field.pull_back(d_z_.data(), d_velocity_.data(), z_.data());
    }

    const long size_, log_prob_, score_;  // the last two are places in a state
    Units z_, velocity_, d_z_, d_velocity_;
    Jet divergence_[VECTORS], d_divergence_[VECTORS] = {};
};

// ds/dt = -grad phi is one reverse pass, in any dimension. Its product with a cotangent is a
// derivative of phi along that cotangent, so the backward pass takes jets of one direction.
class ScoreTransport : public Transport {
  public:
    using Transport::Transport;

    void apply(vec* rate, const vec* times, const vec* state) {
        activate(times, state);
        for (long i = 0; i < size_; ++i) d_velocity_[i][0] = state[score_ + i];
        for (Jet& jet : d_divergence_) jet[0] = splat(1);
        pull_back_field(divergence_);
        for (long i = 0; i < size_; ++i) rate[i] = velocity_[i][0], rate[score_ + i] = -d_z_[i][0];
        for (int v = 0; v < VECTORS; ++v) rate[log_prob_ + v] = -divergence_[v][0];
    }

    void pull_back(vec* d_state, const vec* d_rate, const vec* times, const vec* state) {
        if constexpr (FIRSTS > 0) {
            for (long i = 0; i < size_; ++i) {
                z_[i][FIRST] = -d_rate[score_ + i];
                d_velocity_[i][0] = d_rate[i], d_velocity_[i][FIRST] = state[score_ + i];
            }
            for (int v = 0; v < VECTORS; ++v)
                d_divergence_[v][0] = -d_rate[log_prob_ + v], d_divergence_[v][FIRST] = splat(1);
            activate(times, state);
            pull_back_field();
            for (long i = 0; i < size_; ++i)
                d_state[i] = d_z_[i][0], d_state[score_ + i] = velocity_[i][FIRST];
        }
    }
};

// dH/dt = -H Df - Df' H - Hess phi, from jets of all pairs of axes. A tile is then one vector.
class HessianTransport : public Transport {
  public:
    explicit HessianTransport(const Task& task) : Transport(task), hessian_(score_ + size_) {
        for (int axis = 0; axis < FIRSTS; ++axis) z_[axis][FIRST + axis] = splat(1);
    }

    void apply(vec* rate, const vec* times, const vec* state) {
        activate(times, state, false);
        field.divergence(divergence_);
        Jet& phi = divergence_[0];
        rate[log_prob_] = -phi[0];
        for (int i = 0; i < FIRSTS; ++i) add_scaled(phi, velocity_[i], state[score_ + i]);
        for (int i = 0; i < FIRSTS; ++i) rate[i] = velocity_[i][0], rate[score_ + i] = -phi[FIRST + i];
        for_each_pair([&](int p, int j, int k) {
            vec bend = phi[SECOND + p];
            for (int i = 0; i < FIRSTS; ++i)
                bend += state[entry(j, FIRST + i)] * velocity_[i][k] +
                        state[entry(k, FIRST + i)] * velocity_[i][j];
            rate[entry(j, k)] = rate[entry(k, j)] = -bend;
        });
    }

    void pull_back(vec* d_state, const vec* d_rate, const vec* times, const vec* state) {
        activate(times, state);
        Jet& d_phi = d_divergence_[0];
        d_phi[0] = -d_rate[log_prob_];
        for (int i = 0; i < FIRSTS; ++i) d_phi[FIRST + i] = -d_rate[score_ + i];
        for_each_pair([&](int p, int j, int k) {
            d_phi[SECOND + p] = -d_rate[entry(j, k)] - (j == k ? vec{} : d_rate[entry(k, j)]);
        });
        for (int i = 0; i < FIRSTS; ++i) {
            Jet &f = velocity_[i], &d_f = d_velocity_[i];
            vec d_score{};
            d_f[0] = d_rate[i];
            for (int r = FIRST; r < ROWS; ++r)
                d_f[r] = d_phi[r] * state[score_ + i], d_score += d_phi[r] * f[r];
            d_state[score_ + i] = d_score;
            for (int j = FIRST; j < SECOND; ++j) {
                vec d_entry{};
                for (int k = FIRST; k < SECOND; ++k) {
                    const vec d_turned = -d_rate[entry(j, k)] - d_rate[entry(k, j)];
                    d_entry += d_turned * f[k];
                    d_f[k] += d_turned * state[entry(j, FIRST + i)];
                }
                d_state[entry(j, FIRST + i)] = d_entry;
            }
        }
        pull_back_field();
        for (int i = 0; i < FIRSTS; ++i) d_state[i] = d_z_[i][0];
    }

  private:
    // The Hessian's place in a state, by two rows of a jet.
    long entry(int j, int k) const { return hessian_ + (j - FIRST) * FIRSTS + k - FIRST; }

    const long hessian_;
};
